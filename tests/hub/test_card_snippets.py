"""The example that a card gives for transformers, PEFT or sentence-transformers runs there."""

import pytest

from tests.models.bert import samples
from tests.tiny import tiny_model
from zeropoint import Bert, ZeroPoint

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("is_adapter", [False, True])
@pytest.mark.parametrize("kind", ["chat", "sentences", "labels", "words", "tagger", "reranker"])
def test_the_last_snippet_runs(kind, is_adapter, hub, tmp_path, monkeypatch, capsys):
    source = samples.REFERENCES / kind
    if kind == "chat":
        tiny_model().save_pretrained(source := tmp_path / "source")
    hub.add_repo("me/base", source)
    model = (ZeroPoint if kind == "chat" else Bert).from_pretrained("me/base")
    if is_adapter:
        model.add_adapter(2)
    monkeypatch.chdir(tmp_path)
    model.save_pretrained(folder := tmp_path / "path/to/this/folder")
    ours, theirs = (folder / "README.md").read_text().split("```python")[1:]
    capsys.readouterr()
    exec(ours.split("```")[0], {})
    exec(theirs.split("```")[0], scope := {})
    assert capsys.readouterr().out and "zeropoint" not in theirs.split("```")[0]
    assert not is_adapter or scope["model"].peft_config["default"].r == 2
