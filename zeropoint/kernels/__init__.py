"""Arrays in, arrays out.

Each kernel is written in numpy/, and that version is its specification. One that is marked
`@dispatched` or `@recordable` also has a compiled version, under the same names in numba/.
"""
