"""Arrays in, arrays out.

Each kernel is written in NumPy, and that version is its specification. One that is marked
`@dispatched` also has a Numba twin of the same name, in the file of the same name under compiled/.
"""
