"""Whether an MPI launcher started this process, judged by its environment alone."""

import os
from typing import NamedTuple

SWITCH = "ZEROPOINT_MPI"  # 0 makes a process work by itself, whoever started it

# The variables for the rank and the world size, innermost launcher first: an
# mpiexec inside a Slurm job passes on Slurm's too. A batch script has no SLURM_STEP_NUM_TASKS.
_LAUNCHERS = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),  # MPICH, Intel MPI, MS-MPI
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMIX_RANK", None),
    ("PMI_ID", None),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


class Launch(NamedTuple):
    """A process's place in its job. Some launchers leave the `size` for MPI to tell."""

    rank: int = 0
    size: int | None = 1


def launch() -> Launch:
    """The place of this process. Without a launcher, it is rank 0 of 1."""
    if os.environ.get(SWITCH) == "0":
        return Launch()
    is_srun = os.environ.get("PMIX_NAMESPACE", "").startswith("slurm")
    for rank_name, size_name in _LAUNCHERS:
        size_name = size_name or ("SLURM_STEP_NUM_TASKS" if is_srun else None)
        rank, size = _number(rank_name), _number(size_name) if size_name else None
        if rank is not None and (size or not size_name):
            return Launch(rank, size)
    return Launch()


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
