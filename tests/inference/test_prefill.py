"""A long prompt that several threads read in a pipeline."""

import numpy as np
import pytest

from tests.tiny import random_ids, tiny_model
from zeropoint.base.threads import using_threads
from zeropoint.inference import prefill
from zeropoint.models.architectures import model_types


@pytest.mark.parametrize("model_type", model_types())
def test_it_changes_no_logit(model_type, backend, monkeypatch):
    depth = "n_layer" if model_type == "gpt2" else "num_hidden_layers"
    model, ids = tiny_model(model_type, **{depth: 6}), random_ids(3, 210)
    mask = np.arange(210) >= [[0], [90], [205]]
    with using_threads(1):
        expected = model(ids, mask).data
    with using_threads(3):
        runs, pipelined = [], prefill.pipelined
        monkeypatch.setattr(prefill, "pipelined", lambda *x: runs.append(1) or pipelined(*x))
        cache = model.new_cache(3)
        parts = [
            model(ids[:, at], mask[:, at], cache).data for at in np.split(np.arange(210), [5, 205])
        ]
    np.testing.assert_allclose(np.concatenate(parts, axis=1)[mask], expected[mask], atol=2e-3)
    assert len(runs) == 1


def test_an_error_in_one_thread_reaches_the_caller():
    def read(chunk, layers):
        for layer in layers:
            if chunk.start == 0 and layer == 1:
                raise MemoryError
        return np.zeros((1, 1))

    with using_threads(3), pytest.raises(MemoryError):
        prefill.pipelined(read, range(4), np.ones(9))
