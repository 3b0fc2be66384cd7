import json
import math
import os
import subprocess
import sys

import pytest

from tests.tiny import PAIRS, command_line, run_command, write_rows
from zeropoint import ZeroPoint


def test_generate_keeps_results_and_notices_apart(base):
    expected = ZeroPoint.from_pretrained(base).generate(
        "Hi", max_new_tokens=9, temperature=1, seed=3
    )
    flags = ["--max-new-tokens", 9, "--temperature", 1, "--seed", 3]
    for done in (run_command("generate", base, p, *flags, input="Hi") for p in ("Hi", "-")):
        assert done.stdout == expected + "\n" and "tokens/s" in done.stderr.splitlines()[-1]


def test_chat_keeps_the_conversation_until_reset(base):
    model, replies = ZeroPoint.from_pretrained(base), []
    messages = [{"role": "system", "content": "Be brief"}]
    for words in ("One", "Two"):
        messages.append({"role": "user", "content": words})
        replies.append(model.chat(messages, max_new_tokens=6))
        messages.append({"role": "assistant", "content": replies[-1]})
    flags = ["--system", "Be brief", "--max-new-tokens", 6]
    done = run_command("chat", base, *flags, input="One\n\nTwo\n/reset\nOne\n/exit\nUnread\n")
    assert done.stdout == "".join(f"{reply}\n" for reply in [*replies, replies[0]])


def test_info_downloads_no_weights(base, hub):
    hub.add_repo("me/tiny", base)
    done = run_command("info", "me/tiny", env=hub.env | {"ZEROPOINT_THREADS": "1"})
    facts = dict(map(str.strip, line.split(":")) for line in done.stdout.splitlines())
    parameters = sum(p.size for p in ZeroPoint.from_pretrained(base).parameters())
    assert (facts["threads"], facts["parameters"]) == ("1", f"{parameters:,}")
    assert not any("safetensors" in str(request) for request in hub.requests)


def test_eval_takes_several_files_after_one_flag(base, tmp_path):
    files = [write_rows(tmp_path / f"{n}.jsonl", PAIRS[n::2]) for n in (0, 1)]
    results = json.loads(run_command("eval", base, "--data", *files, "--json").stdout)
    assert results["tokens"] == sum(len(row["completion"]) + 1 for row in PAIRS)
    assert results["perplexity"] == pytest.approx(math.exp(results["loss"]))
    assert results["bits_per_byte"] >= results["loss"] / math.log(2)


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["generate", "me/absent", "Hi"], {}, "me/absent"),
        (["generate", "me/absent", "Hi", "--top-p", "2"], {}, "--top-p"),
        (["info"], {"ZEROPOINT_BACKEND": "cuda"}, "ZEROPOINT_BACKEND"),
        (["info"], {"ZEROPOINT_THREADS": "0"}, "ZEROPOINT_THREADS"),
    ],
)
def test_an_error_is_one_message(hub, arguments, variables, message):
    done = run_command(*arguments, succeeds=False, env=hub.env | variables)
    assert not done.stdout and done.stderr.count("\n") == 1 and message in done.stderr


def test_a_closed_pipe_ends_quietly(base):
    command = command_line("generate", base, "Hi", "--min-new-tokens", 200)
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run(command, stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert done.returncode == 141 and b"Error" not in done.stderr


def python_without_numba(code, **variables):
    program = f"import sys; sys.modules['numba'] = None\n{code}"
    environment = os.environ | variables
    return subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=environment
    )


def test_without_numba_everything_works_unless_it_is_forced(base):
    code = f"""
from zeropoint import ZeroPoint
print(ZeroPoint.from_pretrained({str(base)!r}).generate("Hi", max_new_tokens=5), end="")
assert not {{"torch", "transformers", "jax", "matplotlib"}} & set(sys.modules)
"""
    done = python_without_numba(code, ZEROPOINT_BACKEND="auto")
    assert done.returncode == 0, done.stderr
    assert done.stdout == ZeroPoint.from_pretrained(base).generate("Hi", max_new_tokens=5)
    assert "`fast` extra" in python_without_numba(code, ZEROPOINT_BACKEND="numba").stderr


def test_only_the_first_compile_is_announced(tmp_path):
    pytest.importorskip("numba")
    command = [sys.executable, "-c", "from zeropoint import functional as F; F.swiglu([1, 2])"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "ZEROPOINT_BACKEND": "numba"}
    runs = [subprocess.run(command, capture_output=True, env=environment, check=True) for _ in "12"]
    assert [b"Compiling" in run.stderr for run in runs] == [True, False]
