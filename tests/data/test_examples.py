"""Tokenizing: windows, answers, the cache and splitting."""

import errno
import io
import json
import random
import tempfile
import tracemalloc

import numpy as np
import pytest
import tokenizers

from tests.text import small_tokenizers
from tests.text.small_tokenizers import CHATML, CORPUS, byte_level, characters, chatty, metaspace
from zeropoint.base.errors import ZeroPointError
from zeropoint.data import decoding, load_examples
from zeropoint.hub.source import open_source
from zeropoint.text.tokenizer import Tokenizer
from zeropoint.text.tokenizer_files import load_tokenizer

KINDS = ["characters", "byte_level", "grouped_digits", "metaspace", "word_piece"]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi there"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "what is 2 + 2?"},
    {"role": "assistant", "content": "It is 4."},
]


def joined(examples):
    """The first id, and then every target."""
    return [examples[0][0][0], *np.concatenate([labels[1:] for _, labels in examples])]


def learned(tokenizer, examples):
    return [tokenizer.decode(y[y != -100], skip_special_tokens=False) for _, y in examples]


def awkward_text(seed):
    """Words, and long runs in which a cut would change the tokens."""
    choose = random.Random(seed).choice
    words = [*CORPUS[0].split(" "), " ", "\n", "🦙", "é", "<|endoftext|>", "</s>"]
    runs = ["a" * 9001, "1234567" * 1300, " " * 9000, "=" * 5003, "日本語" * 2000]
    parts = [" ".join(choose(words) for _ in range(900)) + choose(runs) for _ in range(4)]
    return "".join(parts) + "the end"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_streamed_ids_equal_those_of_the_whole_text(kind, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "CHUNK_CHARACTERS", 1500 + 701 * seed)
    tokenizer, text = getattr(small_tokenizers, kind)(), awkward_text(seed)
    (tmp_path / "a.txt").write_bytes(text.encode())
    examples = load_examples(tmp_path / "a.txt", tokenizer, seq_len=100)
    whole = tokenizer.encoding(text)
    assert joined(examples) == whole.ids
    assert examples.target_count == len(whole.ids) - 1
    assert examples.byte_count == len(text[whole.offsets[0][1] :].encode())
    assert set(examples.lengths[:-1]) == {100}


@pytest.mark.parametrize("length", range(2, 12))
def test_windows_overlap_by_one_and_all_have_a_target(length):
    tokenizer = characters()
    examples = load_examples([{"text": "The cat sat"[:length]}], tokenizer, seq_len=4)
    assert joined(examples) == [*tokenizer.encode("The cat sat"[:length]), 0]
    for ids, labels in examples:
        assert ids.dtype == labels.dtype == np.int32
        assert 2 <= len(ids) <= 4
        assert labels.tolist() == [-100, *ids[1:]]


def test_rows_end_once_even_if_padding_is_the_end_token():
    rows = ["a cat", "a mat<|endoftext|>"]
    assert learned(characters(), load_examples(rows, characters(), seq_len=9)) == [
        " cat<|endoftext|>",
        " mat<|endoftext|>",
    ]
    assert load_examples(rows, characters(), seq_len=9, end_token_id=5)[0][1][-1] == 5


@pytest.mark.parametrize("make", [characters, byte_level, metaspace])
@pytest.mark.parametrize(
    ("prompt", "completion"),
    [("Answer: ", "yes"), ("Answer:", " yes"), ("The c", "at"), ("4.", "no")],
)
def test_plain_pairs_agree_with_generation(make, prompt, completion):
    tokenizer = make()
    examples = load_examples([{"prompt": prompt, "completion": completion}], tokenizer, seq_len=32)
    ids, labels = examples[0]
    assert ids[labels == -100].tolist() == tokenizer.encode(prompt)
    assert tokenizer.decode(ids) == prompt + completion
    assert labels[-1] == tokenizer.eos_token_id
    assert examples.byte_count == len(completion)


def test_pairs_go_through_the_template_with_one_bos():
    tokenizer = chatty(metaspace, "{{ bos_token }}" + CHATML)
    examples = load_examples([{"question": "Hi there", "answer": "yes"}], tokenizer, seq_len=64)
    ids, labels = examples[0]
    assert ids[labels == -100].tolist() == tokenizer.encode_chat(CHAT[1:2])
    assert ids.tolist().count(tokenizer.bos_token_id) == 1
    assert learned(tokenizer, examples) == ["yes<|end|>"]


TEMPLATES = {
    "plain": (CHATML, ["Hi<|end|>It is 4.<|end|>"]),
    "generation block": (
        CHATML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
        ["Hi<|end|>It is 4.<|end|>"],
    ),
    "always opens an answer": (
        CHATML.replace("add_generation_prompt", "true"),
        ["Hi<|end|>It is 4.<|end|>"],
    ),
    "rewrites earlier turns": (
        CHATML.replace("{{ m.c", "{{ '(hm)' if loop.last and m.role == 'assistant' }}{{ m.c"),
        ["(hm)Hi<|end|>", "(hm)It is 4.<|end|>"],
    ),
    "opens a new answer otherwise": (
        CHATML.replace("assistant\n", "assistant\n(hm)"),
        ["Hi<|end|>", "It is 4.<|end|>"],
    ),
    "no end of turn": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}",
        [" Hi\n<|endoftext|>", " It is 4.\n<|endoftext|>"],
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_chats_learn_each_answer_after_the_prompt_of_generation(name):
    template, expected = TEMPLATES[name]
    tokenizer = chatty(template=template)
    examples = load_examples([{"messages": CHAT}], tokenizer, seq_len=200)
    assert learned(tokenizer, examples) == expected
    prompts = [
        ids[:start].tolist()
        for ids, labels in examples
        for start in np.flatnonzero(np.diff((labels != -100).astype(int)) == 1) + 1
    ]
    assert prompts == [tokenizer.encode_chat(CHAT[:2]), tokenizer.encode_chat(CHAT[:4])]


def test_long_chats_keep_the_answers_that_fit(caplog):
    tokenizer = chatty()
    seq_len = len(tokenizer.encode_chat(CHAT[:4]))
    rows = [{"messages": CHAT}, {"messages": CHAT[:2]}]
    assert learned(tokenizer, load_examples(rows, tokenizer, seq_len=seq_len)) == ["Hi<|end|>"]
    assert "1 row cut" in caplog.text
    assert "1 row skipped for having no assistant's answer (first at item 2)" in caplog.text


def test_chat_without_a_template_is_refused():
    with pytest.raises(ZeroPointError, match=r"item 1: .*no chat template"):
        load_examples([{"messages": CHAT}], byte_level(), seq_len=64)


def test_rows_whose_answer_does_not_fit_are_counted(caplog):
    tokenizer, too_long = characters(), {"prompt": "a" * 20, "completion": "no"}
    rows = [{"prompt": "a" * 14, "completion": "yes"}, too_long, too_long]
    assert learned(tokenizer, load_examples(rows, tokenizer, seq_len=16)) == ["ye"]
    assert "1 row cut to the sequence length of 16 (first at item 1)" in caplog.text
    assert "2 rows skipped, as the prompt alone fills" in caplog.text
    with pytest.raises(ZeroPointError, match=r"(?s)nothing to learn.*1 row skipped.*seq_len"):
        load_examples([too_long], tokenizer, seq_len=16)


def test_notice_says_how_a_file_was_read(tmp_path, caplog):
    (tmp_path / "a.csv").write_bytes(b"Title\nid;Text\n1;caf\xe9\n2;\n")
    (tmp_path / "b.png").touch()
    load_examples(tmp_path, byte_level(), seq_len=16)
    for part in ("Windows-1252", "semicolons", "1 line above", "'Text'", "line 4", "b.png"):
        assert part in caplog.text


def test_notice_for_many_files_is_short(tmp_path, caplog):
    for number in range(30):
        (tmp_path / f"{number}.jsonl").write_text('"a cat"\n""')
    load_examples(tmp_path, characters(), seq_len=16)
    assert "30 files: 150 target tokens in 30 rows\n  30 rows skipped" in caplog.text
    assert len(caplog.text.splitlines()) < 10


def test_large_ids_survive_the_cache():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 151643}, []))
    examples = load_examples([{"text": "ab"}], Tokenizer(backend), seq_len=4)
    assert [part.tolist() for part in examples[0]] == [[0, 151643], [-100, 151643]]


def test_fingerprint_follows_the_content_alone(tmp_path):
    def fingerprint(data, seq_len=16):
        return load_examples(data, byte_level(), seq_len=seq_len).fingerprint

    (tmp_path / "a.csv").write_text("text\nthe café\n \nthe mat\n", "utf-16")
    rows = ["the café", "the mat"]
    assert fingerprint(tmp_path / "a.csv") == fingerprint(rows)
    assert len({fingerprint(rows), fingerprint(rows[::-1]), fingerprint(rows, 3)}) == 3


def test_split_holds_out_the_end_of_running_text(tmp_path):
    (tmp_path / "a.txt").write_text(CORPUS[0][:61])
    examples = load_examples(tmp_path / "a.txt", characters(), seq_len=7)
    train, validation = examples.split(0.2, seed=1)
    assert (train.target_count, validation.target_count, validation.byte_count) == (48, 12, 12)
    assert joined(train) + joined(validation)[1:] == joined(examples)


def test_split_chooses_whole_rows_by_seed():
    examples = load_examples([{"text": c * 9} for c in "aceimnorst"], characters(), seq_len=4)

    def letters(part):
        return {ids[0] for ids, _ in part}

    train, validation = examples.split(0.3, seed=0)
    assert (len(letters(train)), len(letters(validation))) == (7, 3)
    assert train.target_count + validation.target_count == examples.target_count
    assert letters(examples.split(0.3, seed=0)[1]) == letters(validation)
    assert examples.split(0.3, seed=1)[0].fingerprint != train.fingerprint


@pytest.mark.parametrize(
    ("rows", "fraction", "held"), [(3, 0, 0), (1, 0.5, 0), (3, 0.01, 1), (3, 0.99, 2)]
)
def test_split_never_leaves_training_empty(rows, fraction, held):
    examples = load_examples(["A cat."] * rows, characters(), seq_len=16)
    assert [len(part) for part in examples.split(fraction, 0)] == [rows - held, held]
    with pytest.raises(ZeroPointError, match="fraction"):
        examples.split(1, 0)


def test_cache_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    examples = load_examples(CORPUS, characters(), seq_len=16)
    assert not list(tmp_path.iterdir())
    assert characters().decode(examples[0][0]) == CORPUS[0][:16]


def test_full_disk_is_a_clear_error(monkeypatch):
    class FullFile(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: FullFile())
    with pytest.raises(ZeroPointError, match=r"No space left.*TMPDIR"):
        load_examples(CORPUS, characters(), seq_len=16)


@pytest.mark.parametrize("name", ["a.txt", "a.json"])
def test_a_file_with_no_line_breaks_is_streamed(name, tmp_path):
    def peak(rows):
        (tmp_path / name).write_text(json.dumps([{"text": "the cat sat " * 400}] * rows))
        tracemalloc.start()
        load_examples(tmp_path / name, byte_level(), seq_len=256)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(150) < 1.5 * peak(30)


@pytest.mark.peers
@pytest.mark.parametrize("repo", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_tokenizers(repo, tmp_path):
    from transformers import AutoTokenizer

    ours, theirs = load_tokenizer(open_source(repo)), AutoTokenizer.from_pretrained(repo)
    text = "".join(map(awkward_text, range(8)))
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert joined(load_examples(tmp_path / "a.txt", ours, seq_len=256)) == theirs.encode(text)

    examples = load_examples([{"prompt": "Answer: ", "completion": "yes"}], ours, seq_len=64)
    assert learned(ours, examples) == ["yes" + theirs.eos_token]
    if ours.chat_template:
        ids, _ = load_examples([{"messages": CHAT}], ours, seq_len=256)[0]
        assert ids.tolist() == theirs.apply_chat_template(CHAT)["input_ids"][:-1]
