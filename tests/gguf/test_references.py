"""Both ways against files that llama.cpp's converter made of the models in tests/references."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.gguf.samples import REFERENCES, contents, with_any_tokenizer
from zeropoint import ZeroPoint
from zeropoint.api.export import export

NAMES = sorted(path.stem for path in REFERENCES.glob("*.gguf"))
MODELS = REFERENCES.parents[1] / "references"


@pytest.mark.parametrize("name", NAMES)
def test_its_file_gives_the_logits_of_transformers(name, caplog):
    expected = load_file(MODELS / name / "expected.safetensors")
    model = ZeroPoint.from_pretrained(REFERENCES / f"{name}.gguf")
    np.testing.assert_allclose(model(expected["ids"]).data, expected["logits"], atol=2e-3)
    assert model.tokenizer is None and not caplog.text


@pytest.mark.parametrize("origin", ["checkpoint", "gguf"])
@pytest.mark.parametrize("name", NAMES)
def test_we_write_its_tensors_and_its_settings(name, origin, tmp_path):
    reference = REFERENCES / f"{name}.gguf"
    model = ZeroPoint.from_pretrained(reference if origin == "gguf" else MODELS / name)
    export(with_any_tokenizer(model), tmp_path / "ours.gguf", "F32")
    (keys, tensors), (their_keys, theirs) = contents(tmp_path / "ours.gguf"), contents(reference)
    assert tensors.keys() == theirs.keys()
    for tensor in theirs:
        np.testing.assert_allclose(tensors[tensor][1], theirs[tensor][1], 1e-5, err_msg=tensor)
    family = their_keys["general.architecture"]
    shared = [key for key in their_keys if key.startswith(family) and "vocab_size" not in key]
    assert keys["general.architecture"] == family and len(shared) > 5
    assert {key: keys.get(key) for key in shared} == {key: their_keys[key] for key in shared}
