"""The same programs give what Keras gave."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.keras import programs
from zeropoint import keras

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_outputs_scores_and_trained_weights(name):
    for key, found in programs.run(keras, name).items():
        np.testing.assert_allclose(found, RECORDED[name][key], 1e-4, 2e-5, err_msg=key, strict=True)


@pytest.mark.parametrize("name", programs.VECTORIZERS)
def test_vocabulary_and_vectors(name):
    found = programs.vectorize(keras, name)
    assert found["vocabulary"] == RECORDED[name]["vocabulary"]
    np.testing.assert_allclose(found["outputs"], RECORDED[name]["outputs"], atol=1e-5, strict=True)


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_a_saved_model_goes_on_with_the_same_bits(name, tmp_path):
    model, x, y, how, options = programs.PROGRAMS[name](keras)
    model.compile("adam", **how)
    model.fit(x, y, verbose=0, **options)
    model.save(tmp_path)
    loaded = keras.models.load_model(tmp_path, [programs.lopsided])
    assert type(loaded) is type(model)
    first, second = (m.fit(x, y, verbose=0, **options).history for m in (model, loaded))
    assert first == second
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
