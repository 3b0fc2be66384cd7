"""What an earlier release stored still opens, gives the same results, and resumes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.frozen.uses import CACHES, DOCUMENT, IDS, USES
from zeropoint import ZeroPoint
from zeropoint.api import checkpoint
from zeropoint.hub.layout import LATEST_FORMAT, LOADERS
from zeropoint.models.architectures import model_types

HERE = Path(__file__).parent
EXPECTED = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(HERE.glob("format*/expected.json"))
}


def check(folder, name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / folder, tmp_path / folder))
    monkeypatch.setenv("ZEROPOINT_THREADS", "1")  # Noise is drawn for each thread's piece.
    found = USES[name](name)
    for key, expected in EXPECTED[folder][name].items():
        if np.asarray(expected).dtype.kind == "U":
            assert found[key] == expected
        else:
            np.testing.assert_allclose(found[key], expected, atol=3e-4, err_msg=key)


@pytest.mark.parametrize(("folder", "name"), [(f, name) for f in EXPECTED for name in EXPECTED[f]])
def test_it_goes_on_as_if_it_had_never_been_stored(folder, name, backend, tmp_path, monkeypatch):
    check(folder, name, tmp_path, monkeypatch)


def test_there_is_a_sample_of_each_format_and_family():
    configs = [json.loads(path.read_text()) for path in HERE.glob("format*/**/config.json")]
    configs = [config for config in configs if "model_type" in config]  # and not a pooling's
    assert {config["zeropoint_format"] for config in configs} == {*range(1, LATEST_FORMAT + 1)}
    assert {config["model_type"] for config in configs} == {*model_types(), *LOADERS}


def test_a_new_format_number_does_not_lock_out_an_old_run(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "format_of", lambda *_: LATEST_FORMAT)  # It has 1.
    check("format1", "slots-run", tmp_path, monkeypatch)


@pytest.mark.parametrize("name", CACHES)
def test_a_saved_cache_goes_on_as_a_new_one_does(name, backend):
    source, dtype = CACHES[name]
    model = ZeroPoint.from_pretrained(HERE / source)
    saved = model.load_cache(HERE / "caches" / name)
    new = model.prefill(DOCUMENT, model.new_cache(dtype=dtype))
    assert saved.lengths[0] == new.lengths[0] > 20
    found, expected = (model(np.array(IDS)[:, :5], cache=x).data for x in (saved, new))
    np.testing.assert_allclose(found, expected, atol=2e-3)
