"""Training across processes: the process group, MPI, data parallelism and sharded state."""
