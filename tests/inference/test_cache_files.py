"""A saved cache goes on as if it had stayed in memory. Any other file gets a clear error."""

import numpy as np
import pytest

from tests.tiny import random_ids, tiny_model
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.models import cache_files
from zeropoint.models.architectures import model_types


@pytest.fixture
def saved(tmp_path):
    tiny_model().prefill("A short text").save(tmp_path / "cache")
    return tmp_path / "cache"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("kind", model_types())
def test_a_batch_goes_on_from_its_file(kind, dtype, tmp_path):
    model, ids = tiny_model(kind), random_ids(2, 62)
    cache, mask = model.new_cache(2, dtype), np.arange(60) < np.array([[60], [5]])
    model(ids[:, :60], mask, cache=cache)
    cache.save(tmp_path / "cache")
    model.save_pretrained(tmp_path / "model")
    again = ZeroPoint.from_pretrained(tmp_path / "model")
    found = again(ids[:, 60:], cache=again.load_cache(tmp_path / "cache"))
    np.testing.assert_allclose(found.data, model(ids[:, 60:], cache=cache).data, atol=1e-5)


def test_any_changed_byte_or_lost_end_is_noticed(saved):
    model, whole = tiny_model(), saved.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    for at in *range(0, header - 8, 23), *range(header, len(whole), 499):
        for data in whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
            saved.write_bytes(data)
            with pytest.raises(ZeroPointError, match=r"damaged|not a cache"):
                model.load_cache(saved)


def test_another_models_cache_is_refused(saved, base):
    adapted = tiny_model()
    adapted.add_adapter(2)
    for model, cause in (
        (tiny_model(seed=1), "other weights"),
        (adapted, "another adapter"),
        (ZeroPoint.from_pretrained(base, dtype="int8"), "another dtype"),
        (tiny_model(rms_norm_eps=0.1), "differ in rms_norm_eps"),
        (tiny_model("gpt2"), "configs differ"),
    ):
        with pytest.raises(ZeroPointError, match=f"another model's cache.*{cause}"):
            model.load_cache(saved)
    adapted.prefill("A short text").save(saved)
    (scaled := tiny_model()).add_adapter(2, alpha=9)
    with pytest.raises(ZeroPointError, match="another adapter"):
        scaled.load_cache(saved)


def test_what_is_no_cache_is_named(saved, base, monkeypatch):
    model = tiny_model()
    monkeypatch.setattr(cache_files, "FORMAT", 99)
    model.prefill("Later").save(saved)
    for path, cause in (
        (saved, "Upgrade ZeroPoint"),
        (base / "model.safetensors", "not a cache"),
        (base / "config.json", "not a saved cache"),
        (base, "There is no file"),
        (None, "must be a path"),
    ):
        with pytest.raises(ZeroPointError, match=cause):
            model.load_cache(path)


def test_a_failed_save_keeps_the_earlier_file(saved, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    earlier = saved.read_bytes()
    monkeypatch.setattr(cache_files, "save_file", fill_the_disk)
    with pytest.raises(ZeroPointError, match="No space left"):
        tiny_model().prefill("Other").save(saved)
    assert saved.read_bytes() == earlier and list(saved.parent.iterdir()) == [saved]
