"""Every kind of checkpoint from a later release asks for an upgrade, whatever else is new in it."""

import json
from pathlib import Path

import pytest

from tests.hub.samples import snapshot
from tests.tiny import PAIRS, change_json, tiny_model
from zeropoint import DDPM, Bert, Model, Sequential, ZeroPoint, ZeroPointError, load_optimizer, nn
from zeropoint.conversion.assembly import assemble
from zeropoint.hub.push import push_folder

BERT = Path(__file__).parents[1] / "models/bert/references/labels"
UPGRADE = "format 3, and this release of ZeroPoint reads formats up to 2. Upgrade"


def make_later(folder):
    for path in folder.rglob("*.json"):
        if "zeropoint_format" in json.loads(path.read_text()):
            change_json(path, zeropoint_format=3, model_type="new")
        elif path.name == "adapter_config.json":
            change_json(path, peft_type="NEW")


def with_adapter(folder):
    model = tiny_model()
    model.save_pretrained(folder.with_name("base"))
    model.add_adapter(2)
    model.save_pretrained(folder)


KINDS = {
    "decoder": (lambda folder: tiny_model().save_pretrained(folder), ZeroPoint.from_pretrained),
    "adapter": (with_adapter, ZeroPoint.from_pretrained),
    "bert": (lambda f: Bert.from_pretrained(BERT).save_pretrained(f), Bert.from_pretrained),
    "model": (lambda folder: Sequential([nn.Input(2), nn.Dense(2)]).save(folder), Model.load),
    "ddpm": (lambda folder: DDPM((8, 8), (8, 16)).save_pretrained(folder), DDPM.from_pretrained),
}


@pytest.mark.parametrize("kind", KINDS)
def test_loading_and_pushing(hub, tmp_path, kind):
    save, load = KINDS[kind]
    save(folder := tmp_path / "later")
    make_later(folder)
    hub.add_repo("me/later", folder)
    hub.log_in()
    for act in (lambda: load(folder), lambda: load("me/later"), lambda: push_folder(folder, "a")):
        with pytest.raises(ZeroPointError, match=UPGRADE):
            act()
    assert not any("safetensors" in request for request in hub.requests)


def test_a_run_and_its_optimizer(tmp_path):
    tiny_model().finetune(PAIRS, out=tmp_path, steps=2, save_every=1)
    make_later(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(ZeroPointError, match=UPGRADE):
        load_optimizer(tmp_path, tiny_model())
    with pytest.raises(ZeroPointError, match=UPGRADE):
        tiny_model().finetune(PAIRS, out=tmp_path, steps=4, resume=True)
    assert snapshot(tmp_path) == before


def test_the_parameters_of_a_conversion(tmp_path):
    (tmp_path / "recipe.json").write_text('{"zeropoint_format": 3}')
    with pytest.raises(ZeroPointError, match=UPGRADE):
        assemble(tmp_path)


def test_a_later_checkpoint_is_not_passed_over_for_an_older_one(tmp_path):
    tiny_model().finetune(PAIRS, out=tmp_path, steps=2, save_every=1)
    change_json(tmp_path / "trainer_state.json", zeropoint_format=3)
    with pytest.raises(ZeroPointError, match=UPGRADE):
        tiny_model().finetune(PAIRS, out=tmp_path, steps=4, resume=True)
