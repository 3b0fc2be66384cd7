"""Paths that can't be used, and names that a terminal would obey."""

import errno
import logging
import os

import pytest
from click.testing import CliRunner

from tests.tiny import PAIRS, tiny_model, write_rows
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.cli.commands import zeropoint

ESCAPES = "a\x1b]0;title\x07\x1b[2J\x9b1m\rb\u202e"
SPELLED_OUT = r"a\x1b]0;title\x07\x1b[2J\x9b1m\rb\u202e"


def refusal(*arguments):
    result = CliRunner().invoke(zeropoint, list(map(str, arguments)), color=True)
    assert isinstance(result.exception, SystemExit) and result.exit_code, result.exception
    return result.stderr


@pytest.fixture(params=["closed", "closed/run", "x" * 300, f"new/{'x' * 300}/run"], ids=len)
def unusable(request, tmp_path, monkeypatch):
    """A path, and why it can't be used. Permissions don't bind root, so `stat` stands in."""
    (tmp_path / "closed").mkdir()
    stat = os.stat

    def guarded(path, **options):
        if str(path).startswith(f"{tmp_path / 'closed'}{os.sep}"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", guarded)
    cause = "Permission denied" if "closed" in request.param else "File name too long"
    return tmp_path / request.param, cause


def test_an_unusable_folder_is_one_error_in_python(unusable):
    path, cause = unusable
    model = tiny_model()
    for use in (
        ZeroPoint.from_pretrained,
        model.save_pretrained,
        lambda path: model.finetune(PAIRS, out=path, steps=1),
        lambda path: ZeroPoint.from_pretrained("me/tiny", cache_dir=path, local_files_only=True),
    ):
        with pytest.raises(ZeroPointError, match=f"^Can't open .*: {cause}"):
            use(path)


def test_an_unusable_folder_is_one_message_from_a_command(unusable, base, tmp_path):
    path, cause = unusable
    data = ["--data", write_rows(tmp_path / "rows.jsonl")]
    for arguments in (
        ["finetune", base, *data, "--out", path],
        ["train", *data, "--out", path],
        ["convert", base, *data, "--out", path],
        ["push", path, "me/tiny"],
        ["info", path],
    ):
        last_line = refusal(*arguments).splitlines()[-1]
        assert last_line.startswith("Error: Can't open") and cause in last_line


def test_escape_codes_are_spelled_out(base, tmp_path, caplog):
    (tmp_path / ESCAPES).touch()
    for arguments in (["info", tmp_path], ["info", tmp_path / ESCAPES], ["info", base, ESCAPES]):
        said = refusal(*arguments)
        assert SPELLED_OUT in said and said.replace("\n", "").isprintable()
    with caplog.at_level(logging.WARNING):
        notice(f"Skipping {ESCAPES}.\nAnd é.")
    assert caplog.messages == [f"Skipping {SPELLED_OUT}.\nAnd é."]
