"""Threads that add up the gradients of micro-batches."""

import threading

import numpy as np

from zeropoint import Tensor
from zeropoint.base.threads import using_threads
from zeropoint.training.workers import LossOutput, Workers


def test_sums_do_not_depend_on_which_thread_ends_first():
    weight, terms = Tensor([1.0], requires_grad=True), np.float32([1, 1e8, -1e8, 0])
    last_has_begun = threading.Event()

    def objective(index):
        if index == 3:  # The other thread has added 1 and 2 by now.
            last_has_begun.set()
        assert index > 0 or last_has_begun.wait(60)
        return LossOutput(weight * terms[index], 0.25)

    with using_threads(2), Workers() as workers:
        workers.differentiate(objective, {n: n for n in range(4)}, [weight], [0])
    assert weight.grad.item() == 0  # Added after 1 and 2, the first term would not be lost.
