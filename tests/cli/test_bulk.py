"""`generate --data`, `eval --exact-match` and `chat --file`."""

import json
import signal
import subprocess
import time

import pytest
from click.testing import CliRunner
from filelock import FileLock

from tests.tiny import PAIRS, command_line, tiny_model, write_rows
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.cli.commands import zeropoint
from zeropoint.inference.requests import Continuation

FOUR = ["--max-new-tokens", 4]


def run(*words, succeeds=True, typed=None):
    done = CliRunner().invoke(zeropoint, list(map(str, words)), typed, catch_exceptions=False)
    assert (done.exit_code == 0) == succeeds, done.stderr
    return done


def rows_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def user(words):
    return {"role": "user", "content": words}


@pytest.fixture
def bulk(base, tmp_path, monkeypatch):
    """Runs `generate` from rows.jsonl to out.jsonl. Later flags outrank the earlier."""
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl")

    def generate(*flags, model=base, data="rows.jsonl", **options):
        return run(
            "generate", model, "--data", data, "--out", "out.jsonl", *FOUR, *flags, **options
        )

    return generate


def test_each_row_is_asked_as_training_would_put_it(bulk, base, tmp_path, caplog):
    system, hello = (
        {"role": "system", "content": "Be brief"},
        {"role": "assistant", "content": "Hi"},
    )
    asked = [
        ({"prompt": "One", "id": 7}, [user("One")]),
        ({"question": "Two", "answer": "2", "system": "Be brief"}, [system, user("Two")]),
        ({"messages": [user("Three"), hello]}, [user("Three")]),
        ({"messages": [user("Three"), hello, user("4")]}, [user("Three"), hello, user("4")]),
        ({"instruction": "Add", "input": "5", "output": "mine"}, [user("Add\n\n5")]),
        ({"text": "Six and"}, "Six and"),
    ]
    write_rows(tmp_path / "rows.jsonl", [row for row, _ in asked])
    bulk("--batch-size", 2, "--min-new-tokens", 4)
    assert "6 answers reached the limit" in caplog.text and "Saved 6 rows in" in caplog.text
    model, found = ZeroPoint.from_pretrained(base), rows_of(tmp_path / "out.jsonl")
    assert found[4].pop("original_output") == "mine"
    for written, (row, prompt) in zip(found, asked, strict=True):
        output = model.complete(prompt, max_new_tokens=4, min_new_tokens=4).text
        assert written == row | {"output": output}


def test_a_table_is_asked_by_a_named_column(bulk, tmp_path):
    (tmp_path / "rows.csv").write_text("ticket;topic\nMy card;a\nLost, again;b\n")
    assert "--prompt-column" in bulk(data="rows.csv", succeeds=False).stderr
    bulk("--prompt-column", "ticket", "--choices", "yes", "--choices", "no", data="rows.csv")
    found = rows_of(tmp_path / "out.jsonl")
    assert [row["ticket"] for row in found] == ["My card", "Lost, again"]
    assert {row["output"] for row in found} <= {"yes", "no"}


def test_a_bad_row_keeps_its_place_and_spares_the_rest(bulk, tmp_path, monkeypatch, caplog):
    def take(self, position, logits, take=Continuation.take):
        if self.prompt_length > 50:
            raise ZeroPointError("It broke.")
        take(self, position, logits)

    monkeypatch.setattr(Continuation, "take", take)
    rows = [{"prompt": x} for x in ("", "Good", "long " * 9000, "x" * 50, "Fine")] + [{"other": 1}]
    write_rows(tmp_path / "rows.jsonl", rows)
    bulk()
    assert "4 rows with an output of null. The first is rows.jsonl, line 1" in caplog.text
    found = rows_of(tmp_path / "out.jsonl")
    assert [row["output"] is None for row in found] == [True, False, True, True, False, True]
    causes = [row["output_error"] for row in found if row["output"] is None]
    for cause, words in zip(causes, ["empty", "context", "broke", "no prompt"], strict=True):
        assert words in cause


def test_a_killed_run_resumes_to_the_same_file(base, bulk, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ZEROPOINT_BACKEND", "numpy")
    write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Row {n}"} for n in range(120)])
    flags, out = ["--temperature", 1, "--seed", 5, *FOUR], tmp_path / "out.jsonl"
    words = "generate", base, "--data", "rows.jsonl", "--out", out, "--batch-size", 1, *flags
    with subprocess.Popen(command_line(*words), stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (out.exists() and out.read_bytes().count(b"\n") > 2):
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL and 2 < len(rows_of(out)) < 120
    bulk(*flags)
    resumed = out.read_bytes()
    bulk(*flags, "--overwrite")
    assert caplog.text.count("of the 120 rows already") == 1
    assert resumed == out.read_bytes() and len({row["output"] for row in rows_of(out)}) > 100


@pytest.mark.parametrize("lost", [1, 4, 30, 75])
def test_half_a_line_is_written_again(bulk, tmp_path, lost):
    bulk()
    whole = (out := tmp_path / "out.jsonl").read_bytes()
    out.write_bytes(whole[:-lost])
    bulk()
    assert out.read_bytes() == whole


def test_an_answer_that_breaks_its_constraint_says_so(bulk, tmp_path):
    bulk("--regex", "[a-z]{20}")
    assert all("cut short" in row["output_error"] for row in rows_of(tmp_path / "out.jsonl"))


def test_a_rows_variables_outrank_the_flags(bulk, tmp_path):
    (model := tiny_model()).tokenizer.chat_template = "{{ messages[0].content }}{{ a }}{{ b }}"
    model.save_pretrained("moody")
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go", "chat_template_kwargs": {"b": "3"}}])
    bulk("--chat-template-kwargs", '{"a": "1", "b": "2"}', model="moody")
    outputs = [model.generate(x, max_new_tokens=4) for x in ("Go13", "Go12", "Go3")]
    assert [x == rows_of(tmp_path / "out.jsonl")[0]["output"] for x in outputs] == [1, 0, 0]


def test_a_run_does_not_go_on_from_another(bulk, base, tmp_path):
    bulk()
    whole = (out := tmp_path / "out.jsonl").read_bytes()
    tiny_model(seed=1).save_pretrained("other")
    assert "another model" in bulk(model="other", succeeds=False).stderr
    (same := ZeroPoint.from_pretrained(base)).generation_config = {"repetition_penalty": 2}
    same.save_pretrained("same")
    assert "another model" in bulk(model="same", succeeds=False).stderr
    assert "99999" in bulk("--overwrite", "--logit-bias", '{"99999": 1}', succeeds=False).stderr
    assert "another --temperature" in bulk("--temperature", 1, succeeds=False).stderr
    with FileLock(tmp_path / ".out.jsonl.lock"):
        assert "Another run" in bulk("--overwrite", succeeds=False).stderr
    write_rows(tmp_path / "rows.jsonl", [PAIRS[0], *PAIRS])
    assert "Line 2 of" in bulk(succeeds=False).stderr
    assert out.read_bytes() == whole


@pytest.mark.parametrize("text", ['{"mine": 1}', "My notes\n"])
def test_a_file_of_the_users_is_left_alone(bulk, tmp_path, text):
    (out := tmp_path / "out.jsonl").write_text(text)
    assert "--overwrite" in bulk(succeeds=False).stderr
    assert "part of the data" in bulk("--overwrite", data="out.jsonl", succeeds=False).stderr
    assert out.read_text() == text


def test_json_lines_are_not_written_under_another_formats_name(bulk, tmp_path):
    assert "ends in .jsonl" in bulk("--out", "out.csv", succeeds=False).stderr
    assert not (tmp_path / "out.csv").exists()


def test_evals_batch_size_also_limits_the_answers_in_flight(base, tmp_path, monkeypatch):
    def engine(self, batch_size, *others, usual=ZeroPoint._engine, **named):
        sizes.append(batch_size)
        return usual(self, batch_size, *others, **named)

    sizes, data = [], write_rows(tmp_path / "rows.jsonl")
    monkeypatch.setattr(ZeroPoint, "_engine", engine)
    for flags in [], ["--batch-size", 2]:
        run("eval", base, "--data", data, "--exact-match", *FOUR, *flags)
    assert sizes == [None, 2]


def test_exact_match_counts_the_answers_that_the_model_writes(base, tmp_path):
    model, prompts = ZeroPoint.from_pretrained(base), [pair["prompt"] for pair in PAIRS[:4]]
    said = model.chat([[user(prompt)] for prompt in prompts], choices=["a", "be", "sea"])
    model.generation_config = {"do_sample": True, "temperature": 100}
    model.save_pretrained(tmp_path / "sampling")
    answers = [said[0], f" {said[1]}\n", said[2], said[3].upper()]
    rows = [{"prompt": x, "completion": y} for x, y in zip(prompts, answers, strict=True)]
    words = "eval", tmp_path / "sampling", "--data", write_rows(tmp_path / "rows.jsonl", rows)
    choices = "--choices", '["a", "be", "sea"]'
    results = json.loads(run(*words, *choices, "--exact-match", "--json").stdout)
    assert results["exact_match"] == 0.75 and results["loss"] > 0
    assert "goes with --exact-match" in run(*words, *choices, succeeds=False).stderr
    write_rows(tmp_path / "rows.jsonl", [{"text": "No answer here"}])
    assert "pairs or chats" in run(*words, "--exact-match", succeeds=False).stderr


@pytest.mark.parametrize("kind", ["llama", "zeropoint"])
def test_a_chat_about_files_starts_from_its_saved_cache(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (model := tiny_model(kind)).save_pretrained("model")

    def chat(text, *flags):
        """The answers are right, and this is how many tokens were read for them."""
        done = run("chat", "model", "--cache", "kept", *FOUR, *flags, typed="Who?\n/reset\nWhy?\n")
        opening = {"role": "system", "content": f"The file notes.txt says:\n\n{text}"}
        replies = [model.chat([opening, user(x)], max_new_tokens=4) for x in ("Who?", "Why?")]
        assert done.stdout == "".join(f"{reply}\n" for reply in replies)
        counts = (line[1:].split()[0] for line in done.stderr.splitlines() if " tokens in " in line)
        return sum(map(int, counts))

    for text in "A long tale. " * 12 + "The end.", "Another one. " * 12 + "So there.":
        (tmp_path / "notes.txt").write_text(text)
        assert chat(text, "--file", "notes.txt") > 200
        assert chat(text, "--file", "notes.txt") == chat(text) < 40


@pytest.mark.parametrize(
    "flags", [["--chat-template-kwargs", '{"day": "Friday"}'], ["--cache-dtype", "float16"]]
)
def test_a_chat_replaces_a_cache_of_other_settings(flags, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    model = tiny_model()
    model.tokenizer.chat_template = "{{ day }}" + model.tokenizer.chat_template
    model.save_pretrained("model")
    chat = "chat", "model", "--cache", "kept", *FOUR
    run(*chat, "--system", "A long tale. " * 12)
    run(*chat, *flags)
    assert "is replaced" in caplog.text
    assert run(*chat, *flags, typed="Who?\n").stderr.startswith("[16 prompt tokens")


def test_a_chat_never_writes_over_what_is_not_its_cache(base, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Mine")
    done = run("chat", base, "--file", notes, "--cache", notes, succeeds=False)
    assert "not a saved cache" in done.stderr and notes.read_text() == "Mine"
    assert "no " in run("chat", base, "--cache", tmp_path / "absent", succeeds=False).stderr
    ZeroPoint.from_pretrained(base).prefill("Mine").save(saved := tmp_path / "python.cache")
    assert "--file" in run("chat", base, "--cache", saved, succeeds=False).stderr
    notes.write_text("word " * 9000)
    assert "context" in run("chat", base, "--file", notes, succeeds=False).stderr
