"""Training across processes. `world` gives the process group that this one belongs to."""

import atexit
import functools
import os
import signal
import sys
import time
from contextlib import suppress

from zeropoint.base.launcher import launch
from zeropoint.base.optional import is_installed
from zeropoint.distributed.group import ALONE, ProcessGroup


def world() -> ProcessGroup:
    """The ranks of this job. Under a launcher, the first call waits for all of them."""
    if launch().size == 1:
        return ALONE
    ranks = _joined()
    return ALONE if ranks.is_alone else ranks


@functools.cache
def _joined() -> ProcessGroup:
    if launch() == (0, None) and not is_installed("mpi4py"):
        return ALONE  # This may be a job of one. If it is not, the others say what is missing.
    from zeropoint.distributed.mpi import join

    return join()


@atexit.register
def _end_job_after_early_error() -> None:
    """MPICH has the others wait for a rank that never joins them, unless a signal ends it."""
    attempts = _joined.cache_info()
    has_failed = attempts.misses or (hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
    if has_failed and not attempts.currsize and launch().size != 1 and "PMI_FD" in os.environ:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        time.sleep(0.2)  # for the launcher to pass on the error's message
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
