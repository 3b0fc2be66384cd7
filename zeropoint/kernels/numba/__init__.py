"""Numba twins of the kernels. Only the dispatcher imports these files."""
