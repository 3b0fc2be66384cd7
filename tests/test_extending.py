"""The files that docs/architecture.md adds to the package work as it says, with no other change."""

import importlib
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.tiny import PAIRS, change_json, random_ids, replay_of, tiny_model
from zeropoint import Model, Sequential, Tensor, ZeroPoint, check_gradients, nn
from zeropoint.optim import Optimizer

ROOT = Path(__file__).parents[1]
X = np.random.default_rng(0).standard_normal((16, 3))


@pytest.fixture
def added(tmp_path, monkeypatch):
    """Put the page's files on their packages' paths, and give a function that imports one."""
    text, modules = (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), {}
    for folder, name, code in re.findall(r"```python\n# (\S+)/(\w+)\.py\n(.*?)```", text, re.S):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / f"{name}.py").write_text(code)
        package = importlib.import_module(folder.replace("/", "."))
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / folder)])
        modules[name] = f"{package.__name__}.{name}"
    yield lambda name: importlib.import_module(modules[name])
    for module in modules.values():
        sys.modules.pop(module, None)
    Optimizer._classes.pop("lion", None)


def test_an_operation(added):
    softsign = added("softsign").softsign
    assert softsign([-1, 3]).data.tolist() == [-0.5, 0.75]
    check_gradients(softsign, X)


def test_a_layer(added, tmp_path):
    kind = added("prelu").PReLU
    model = Sequential([nn.Input((3,)), kind(0.5)])
    assert model.predict([[-2, 0, 2]]).tolist() == [[-1, 0, 2]]
    model.compile("mse", "sgd")
    before = model.evaluate(X, np.abs(X))["loss"]
    model.fit(X, np.abs(X), verbose=False)
    model.save(tmp_path / "model")
    assert Model.load(tmp_path / "model", [kind]).evaluate(X, np.abs(X))["loss"] < before


def test_an_optimizer(added, tmp_path):
    weight = Tensor([1, 1], requires_grad=True)
    (weight * [3, -2]).sum().backward()
    added("lion").Lion([weight], lr=0.25).step()
    assert weight.data.tolist() == [0.75, 1.25]

    out, model = tmp_path / "run", tiny_model()
    whole = model.finetune(PAIRS, out=out, optimizer="lion", steps=4, save_every=2)
    resumed = ZeroPoint.from_pretrained(out / "checkpoints/step-2").finetune(PAIRS, resume=True)
    assert resumed == whole[2:]


def test_an_architecture(added, tmp_path):
    """By default Seed-OSS has Qwen2's biases, and so must give what transformers gave for that."""
    folder = shutil.copytree(ROOT / "tests/references/qwen2", tmp_path / "seed")
    shutil.rmtree(folder / "adapter")
    expected = load_file(folder / "expected.safetensors")
    change_json(folder / "config.json", model_type="seed_oss", head_dim=16)
    logits = ZeroPoint.from_pretrained(folder)(expected["ids"])
    np.testing.assert_allclose(logits.data, expected["logits"], atol=1e-4)

    model, ids = tiny_model("seed_oss"), random_ids(1, 12)
    model.save_pretrained(tmp_path / "base")
    before = model(ids).data
    model.finetune(PAIRS, out=tmp_path / "run", lora=2, steps=2, lr=0.01)
    again = ZeroPoint.from_pretrained(tmp_path / "run")
    cache = again.new_cache()
    stepwise = np.hstack([again(ids[:, [t]], cache=cache).data for t in range(12)])
    np.testing.assert_allclose(stepwise, model(ids).data, atol=1e-4)
    assert abs(stepwise - before).max() > 1e-2 and replay_of(cache) is not None
