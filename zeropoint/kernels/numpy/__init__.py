"""The kernels in NumPy. Each is the specification of any other version of it."""
