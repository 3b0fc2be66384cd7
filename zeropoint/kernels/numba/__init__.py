"""The kernels compiled with Numba. Only kernels/dispatch.py and replay.py import these."""
