"""No token reaches a log, a card, a checkpoint or the Hub's records."""

from pathlib import Path

import pytest

from tests.hub.samples import snapshot
from tests.tiny import PAIRS, change_json, run_command, tiny_model, write_rows
from zeropoint import ZeroPoint, ZeroPointError


def test_a_whole_run_with_tokens_strewn_about(hub, base, tmp_path):
    token = hub.log_in()
    for name in ("config.json", "tokenizer_config.json"):
        change_json(base / name, token=token)  # Some versions of transformers saved it there.
    hub.add_repo("me/base", base, private=True)
    hub.fail("POST .*/commit/", 500)
    data, out = write_rows(tmp_path / "rows.jsonl", PAIRS), tmp_path / "out"
    flags = ["--data", data, "--out", out, "--steps", 2, "--save-every", 1, "--push", "me/tuned"]
    done = run_command("finetune", "me/base", *flags, env=hub.env | {"HF_HUB_VERBOSITY": "debug"})
    files = [*snapshot(out).values(), *hub.files("me/tuned").values()]
    assert b"(token)" in hub.files("me/tuned")["config.json"]
    assert not any(token.encode() in content for content in files)
    assert token not in done.stdout + done.stderr


@pytest.mark.parametrize("kind", ["jwt", "oauth"])
def test_short_lived_tokens_are_masked_whole(kind):
    token = f"hf_{kind}_eyJ{'a' * 20}.{'b-_' * 20}.{'c' * 20}"
    with pytest.raises(ZeroPointError, match=r"no folder \(token\) Give"):
        ZeroPoint.from_pretrained(Path(token))


def test_a_token_in_the_wrong_argument(hub):
    token, model = hub.log_in(), tiny_model()
    for mistake in (
        lambda: ZeroPoint.from_pretrained(token),
        lambda: ZeroPoint.from_pretrained("me/model", dtype=token),
        lambda: model.push_to_hub(token),
        lambda: model.finetune([{"text": [token]}]),
    ):
        with pytest.raises(ZeroPointError, match=r"\(token\)") as error:
            mistake()
        assert token not in str(error.value)
    assert not hub.requests
    model.push_to_hub("me/model", commit_message=token)
    assert hub.commits("me/model")[0].title == "(token)"
