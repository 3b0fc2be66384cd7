"""A card says only what is true of the weights that are saved with it."""

import re

import pytest

from tests.tiny import PAIRS, random_ids, tiny_model
from zeropoint import ZeroPoint, optim

CHANGED = "The weights were changed after this run."
LICENSE = "license: other\nlicense_name: tiny-1.0\nlicense_link: https://example.org/tiny\n"


def card_of(model, folder, **options):
    model.save_pretrained(folder, **options)
    return (folder / "README.md").read_text()


def test_only_what_the_peers_can_load_gets_a_snippet_for_them(tmp_path):
    assert "transformers import" in card_of(tiny_model(), tmp_path / "plain")
    assert "transformers" not in card_of(tiny_model(), tmp_path / "rounded", dtype="int4")
    assert "transformers" not in card_of(tiny_model("zeropoint"), tmp_path / "slots")


def section(card, heading):
    found = re.search(rf"## {heading}\n(.*?)\n(## |<!--)", card, re.DOTALL)
    return found and found[1]


def train(source, out, **options):
    model = ZeroPoint.from_pretrained(source)
    model.finetune(PAIRS, val_data=PAIRS, out=out, steps=2, **options)
    card = (out / "README.md").read_text()
    assert "| steps | 2 |" in section(card, "Training") and "loss" in section(card, "Evaluation")
    return model, card


@pytest.mark.parametrize("route", ["memory", "folder", "hub"])
def test_a_merge_keeps_the_run_and_its_results(base, tmp_path, hub, route):
    model, before = train(base, tmp_path / "run", lora=2)
    hub.add_repo("me/adapter", tmp_path / "run")
    if route != "memory":
        model = ZeroPoint.from_pretrained("me/adapter" if route == "hub" else tmp_path / "run")
    model.merge_adapter()
    after = card_of(model, tmp_path / "merged")
    for heading in ("Training", "Evaluation"):
        assert section(after, heading) == section(before, heading)


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("is_reloaded", [False, True])
def test_further_steps_drop_the_results(base, tmp_path, lora, is_reloaded):
    model, _ = train(base, tmp_path / "run", lora=lora)
    model = ZeroPoint.from_pretrained(tmp_path / "run") if is_reloaded else model
    model.loss(random_ids(1, 9)).backward()
    optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1).step()
    if lora:
        model.merge_adapter()
    card = card_of(model, tmp_path / "later")
    assert CHANGED in card and "| steps | 2 |" in card and "loss" not in card
    assert CHANGED in card_of(ZeroPoint.from_pretrained(tmp_path / "later"), tmp_path / "copy")


def test_a_further_run_replaces_the_last_one(base, tmp_path):
    train(base, tmp_path / "run")
    model = ZeroPoint.from_pretrained(tmp_path / "run")
    model.finetune(PAIRS, steps=3, val_fraction=0)
    card = card_of(model, tmp_path / "run")
    assert "| steps | 3 |" in card and CHANGED not in card and "loss" not in card


def test_rounding_drops_the_results(base, tmp_path):
    model, _ = train(base, tmp_path / "run")
    rounded = ZeroPoint.from_pretrained(tmp_path / "run", dtype="int8")
    for card in (
        card_of(model, tmp_path / "a", dtype="bfloat16"),
        card_of(rounded, tmp_path / "b"),
    ):
        assert section(card, "Training") and not section(card, "Evaluation")


def test_the_licence_and_the_base_are_passed_on_through_a_folder(base, tmp_path, hub):
    (base / "README.md").write_text(f"---\n{LICENSE}---\n")
    hub.add_repo("them/tiny", base)
    model, first = train("them/tiny", tmp_path / "first")
    _, second = train(tmp_path / "first", tmp_path / "second")
    model.add_adapter(2)
    on_a_folder = card_of(model, tmp_path / "adapter")
    for card in (first, second, on_a_folder):
        assert all(line in card.splitlines() for line in LICENSE.splitlines())
        assert ("base_model: them/tiny\n" in card) == (card is not on_a_folder)


def test_a_model_pushed_back_does_not_name_itself_as_its_base(base, hub):
    hub.log_in()
    hub.add_repo("them/tiny", base)
    ZeroPoint.from_pretrained("them/tiny").push_to_hub("me/tiny")
    model = ZeroPoint.from_pretrained("me/tiny")
    model.finetune(PAIRS, steps=1)
    model.push_to_hub("me/tiny")
    assert "base_model: them/tiny\n" in hub.files("me/tiny")["README.md"].decode()
