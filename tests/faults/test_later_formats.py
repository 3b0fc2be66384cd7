"""Every kind of checkpoint from a later release asks for an upgrade, whatever else is new in it."""

import json
from pathlib import Path

import pytest

from tests.hub.samples import snapshot
from tests.tiny import PAIRS, change_json, tiny_model
from zeropoint import DDPM, Bert, Model, Sequential, ZeroPoint, ZeroPointError, load_optimizer, nn
from zeropoint.conversion.assembly import assemble
from zeropoint.hub.layout import format_of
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


def saved_format(model, folder):
    model.save_pretrained(folder)
    return json.loads((folder / "config.json").read_text())["zeropoint_format"]


LLAMA3 = {"rope_type": "llama3", "factor": 2, "low_freq_factor": 1, "high_freq_factor": 4}
LENGTH = "original_max_position_embeddings"


@pytest.mark.parametrize(
    ("model_type", "config", "number"),
    [
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, 1),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2}}, 2),
        ("llama", {"rope_scaling": LLAMA3 | {LENGTH: 16}, LENGTH: 16}, 1),
        ("llama", {"rope_scaling": LLAMA3 | {LENGTH: 16}, LENGTH: 8}, 2),
        ("qwen2", {"use_sliding_window": False, "sliding_window": 4}, 1),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4}, 2),
        ("gpt2", {"scale_attn_weights": True}, 1),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, 2),
    ],
)
def test_only_settings_that_the_first_release_lacks_get_format_2(
    model_type, config, number, tmp_path
):
    assert saved_format(tiny_model(model_type, **config), tmp_path) == number


def test_so_do_taggers_and_embedders_with_later_parts(tmp_path):
    assert saved_format(Bert.from_pretrained(BERT.with_name("tagger")), tmp_path / "tagger") == 2
    embedder = Bert.from_pretrained(BERT.with_name("sentences"))
    assert embedder._spec.tensors and saved_format(embedder, tmp_path / "dense") == 2
    for width, number in (None, 1), (4, 2):
        files = {"config_sentence_transformers.json": {"truncate_dim": width}}
        assert format_of({"model_type": "bert"}, files) == number
