"""Threads that add up the gradients of a batch's pieces."""

import threading

import numpy as np

from zeropoint import Tensor
from zeropoint.base.threads import using_threads
from zeropoint.training.workers import LossOutput, Workers


def test_a_piece_that_is_ready_first_is_added_in_its_turn():
    weight, last_is_ready = Tensor(np.ones(3, np.float32), requires_grad=True), threading.Event()

    def objective(factor):
        if factor == 1:
            last_is_ready.set()
        last_is_ready.wait()
        return LossOutput((weight * factor).sum(), 1)

    pieces = dict(enumerate([1e9, -1e9, 1]))  # In another order, the 1 is lost in rounding.
    with using_threads(3), Workers() as workers:
        workers.differentiate(objective, pieces, [weight], [0])
    assert (weight.grad == 1).all()
