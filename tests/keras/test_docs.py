"""The code in the framework's pages runs, and the pictures that they show are the ones it draws."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["tutorial.md", "framework.md"])
def test_the_page_runs(page, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    text = (DOCS / page).read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {"__name__": "page"})
    pictures = re.findall(r"!\[.*\]\((.*)\)", text)
    assert pictures and all((tmp_path / n).exists() and (DOCS / n).exists() for n in pictures)
