"""Against what transformers and PEFT computed on tiny models that they wrote."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from zeropoint import ZeroPoint, optim

RECORDED = Path(__file__).parents[1] / "references"
NAMES = sorted(path.name for path in RECORDED.iterdir())
ADAPTED = [name for name in NAMES if (RECORDED / name / "adapter").exists()]
every_model = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(scope="module", params=["recorded", pytest.param("live", marks=pytest.mark.peers)])
def references(request, tmp_path_factory):
    if request.param == "recorded":
        return RECORDED
    from scripts.record_references import record

    folder = tmp_path_factory.mktemp("live")
    for name in NAMES:
        record(name, folder / name)
    return folder


@pytest.fixture
def expected(references, name):
    return load_file(references / name / "expected.safetensors")


@every_model
def test_logits_and_greedy_tokens(references, name, expected, backend):
    model = ZeroPoint.from_pretrained(references / name)
    np.testing.assert_allclose(model(expected["ids"]).data, expected["logits"], atol=1e-4)
    tokens, cache = expected["ids"][0, :5].tolist(), model.new_cache()
    while len(tokens) < 25:
        tokens.append(model._predictor.next_logits([tokens[cache.lengths[0] :]], cache).argmax())
    assert tokens == expected["greedy"][0].tolist()


@every_model
def test_gradients_and_twenty_adamw_steps(references, name, expected, backend):
    model = ZeroPoint.from_pretrained(references / name)
    names, ids, losses = model._architecture.names, expected["ids"], []
    updater = optim.Updater(optim.AdamW(model.parameters(), 3e-3, weight_decay=0.1), clip_norm=1)
    for step in range(20):
        loss = model.loss(ids)
        loss.backward()
        for ours, parameter in model.named_parameters() if step == 0 else ():
            if not parameter.requires_grad:
                continue
            stored = names.stored(ours)
            found = names.oriented(stored, parameter.grad)
            np.testing.assert_allclose(
                found, expected[f"gradient.{stored}"], 1e-3, 2e-6, err_msg=ours
            )
        updater.update()
        losses.append(loss.item())
    np.testing.assert_allclose(losses, expected["losses"], rtol=1e-4)
    np.testing.assert_allclose(model(ids[:1]).data, expected["trained_logits"], atol=2e-3)


@pytest.mark.parametrize("name", ADAPTED)
def test_adapters_load_save_and_merge(references, name, expected, backend, tmp_path, monkeypatch):
    monkeypatch.chdir(references)
    model = ZeroPoint.from_pretrained(references / name / "adapter")
    model.save_pretrained(tmp_path / "adapter")
    model.merge_adapter()
    model.save_pretrained(tmp_path / "merged")
    for folder in (references / name / "adapter", tmp_path / "adapter", tmp_path / "merged"):
        logits = ZeroPoint.from_pretrained(folder)(expected["ids"]).data
        np.testing.assert_allclose(logits, expected["adapted_logits"], atol=1e-4)


@every_model
def test_saving_gives_back_the_same_tensors(references, name, tmp_path, backend):
    ZeroPoint.from_pretrained(references / name).save_pretrained(tmp_path)
    theirs = {}
    for path in (references / name).glob("model*.safetensors"):
        theirs |= load_file(path)
    ours = load_file(tmp_path / "model.safetensors")
    assert {key: (x.dtype, x.shape, x.tobytes()) for key, x in ours.items()} == {
        key: (x.dtype, x.shape, x.tobytes()) for key, x in theirs.items()
    }


@pytest.mark.parametrize("name", ["llama", "llama3-rope", "linear-rope"])
def test_the_old_config_layout(references, name, expected, tmp_path):
    shutil.copytree(references / name, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
    rope["type"] = rope.pop("rope_type")
    config["rope_scaling"] = None if rope["type"] == "default" else rope
    (tmp_path / "config.json").write_text(json.dumps(config))
    logits = ZeroPoint.from_pretrained(tmp_path)(expected["ids"]).data
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
