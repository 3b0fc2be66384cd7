"""The public names, signatures and flags are those of surface.txt, and the docs use no others."""

import re
from pathlib import Path

import pytest

import zeropoint
from tests.frozen import surface
from tests.tiny import tiny_model
from zeropoint import Callback, Sequential, nn

ROOT = Path(__file__).parents[2]


def test_nothing_public_has_changed_or_gone():
    lines = surface.present()
    assert sorted(line for line in surface.recorded() if not surface.is_kept(line, lines)) == []


def test_nothing_has_become_public_unnoticed():
    advice = "Give these an underscore, or document them and run python -m tests.frozen.surface."
    assert sorted(surface.present() - surface.recorded()) == [], advice


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ("f(a, b=1, c=(1, 2))", True),
        ("f(a, b=1, *, c=None)", True),
        ("f(a, b=1, *, c)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, b=10)", False),
        ("f(a, b=10, c=2)", False),
        ("f(a, c=2, b=1)", False),
        ("f(a)", False),
    ],
)
def test_only_optional_parameters_may_be_added(now, is_kept):
    assert surface.is_kept("f(a, b=1)", {now}) == is_kept


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [("f(a, b=1, **more)", True), ("f(a, b, **more)", False), ("f(a, b=1)", False)],
)
def test_optional_parameters_may_come_before_the_other_keywords(now, is_kept):
    assert surface.is_kept("f(a, **more)", {now}) == is_kept


def test_the_objects_that_calls_hand_out_have_their_documented_parts(tmp_path):
    model = tiny_model()
    assert model.tokenizer.decode(model.tokenizer.encode("Hi")) == "Hi"
    assert model.config["model_type"] == "llama" and model.generation_config == {}
    model([[1, 2]], cache=(cache := model.new_cache()))
    assert cache.nbytes > 0
    cache.copy().save(path=tmp_path / "cache")
    assert model.load_cache(tmp_path / "cache").nbytes > 0
    fields = "text token_ids logprobs top_logprobs finish_reason tool_calls reasoning"
    assert vars(model.complete("Hi", max_new_tokens=1)).keys() >= set(fields.split())

    class Stop(Callback):
        def on_epoch(self, loop):
            loop.stop = loop.model is network

    network = Sequential([nn.Dense(1)])
    network.compile("mse")
    result = network.fit([[1.0], [2.0]], [1.0, 2.0], epochs=3, callbacks=[Stop()], verbose=False)
    assert result.epoch == [1] and list(result.history) == ["loss"]


def test_the_manual_names_nothing_private():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("model_cards/*/*.md")]
    pages.remove(ROOT / "docs/architecture.md")  # It is for those who change the package.
    public = {re.match(r"[\w.]*", line)[0] for line in surface.present()}
    public |= {name.rpartition(".")[0] for name in public}
    for page in [*pages, *Path(zeropoint.__file__).parent.glob("hub/templates/*/*.jinja")]:
        text = page.read_text(encoding="utf-8")
        named = re.findall(r"(?<![\w/])zeropoint(?:\.\w+)+", text)
        for module, names in re.findall(r"from (zeropoint\S*) import ([\w, ]+)", text):
            named += [f"{module}.{name.split()[0]}" for name in names.split(",")]
        assert set(named) - public == set(), page.name
