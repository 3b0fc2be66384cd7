"""Tokenizers through GGUF's keys and back."""

import pytest
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from tests.gguf.samples import HELLO, contents, exportable
from tests.text import small_tokenizers
from tests.text.small_tokenizers import CORPUS, chatty, metaspace
from zeropoint import ZeroPoint
from zeropoint.api.export import export

TEXTS = [*CORPUS[:2], "", "  two  spaces 12345 é e\u0301 日本 🙂\n\n", "a<|end|> b<|start|>c"]
# As in the tokenizer.json of each family.
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


def split_by(first, use_regex=False, normalizer=None, ignore_merges=False):
    backend = (tokenizer := chatty()).backend
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    backend.pre_tokenizer = pre_tokenizers.Sequence([first, last])
    backend.normalizer, backend.model.ignore_merges = normalizer, ignore_merges
    return tokenizer


def pattern(text):
    return pre_tokenizers.Split(Regex(text), "isolated")


def spaces_as(*steps):
    tokenizer = chatty(metaspace, "{{ bos_token }}" + small_tokenizers.CHATML)
    tokenizer.backend.pre_tokenizer = None
    tokenizer.backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    return tokenizer


def through_a_file(tokenizer, tmp_path):
    export(exportable(tokenizer=tokenizer), path := tmp_path / "a.gguf")
    keys = {key.removeprefix("tokenizer.ggml."): x for key, x in contents(path)[0].items()}
    return ZeroPoint.from_pretrained(path).tokenizer, keys


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (chatty, {"model": "gpt2", "pre": "gpt-2", "add_bos_token": False}),
        (lambda: split_by(pre_tokenizers.Digits(True), True), {"pre": "smollm"}),
        (lambda: split_by(pattern(LLAMA3), ignore_merges=True), {"pre": "llama-bpe"}),
        (lambda: split_by(pattern(LLAMA3)), {"pre": "dbrx"}),
        (lambda: split_by(pattern(QWEN2), normalizer=normalizers.NFC()), {"pre": "qwen2"}),
        (spaces_as, {"model": "llama", "add_space_prefix": False, "add_bos_token": True}),
        (lambda: spaces_as(normalizers.Prepend("▁")), {"add_space_prefix": True}),
    ],
)
def test_each_kind_gets_its_name_and_comes_back_with_the_same_ids(make, expected, tmp_path, caplog):
    back, keys = through_a_file(tokenizer := make(), tmp_path)
    assert {key: keys[key] for key in expected} == expected and not caplog.text
    assert len(keys["tokens"]) == 384 and back.vocab_size == tokenizer.vocab_size
    assert back.special_ids >= {tokenizer.eos_token_id, *tokenizer.encode("<|end|>")[-1:]}
    assert back.encode_chat(HELLO) == tokenizer.encode_chat(HELLO)
    for text in TEXTS:
        assert back.encode(text) == tokenizer.encode(text)
    assert back.decode(back.encode(CORPUS[0])) == CORPUS[0]


def test_where_llama_cpp_cannot_match_both_the_chat_wins_and_a_notice_says_so(tmp_path, caplog):
    back, keys = through_a_file(tokenizer := chatty(metaspace), tmp_path)
    assert not keys["add_space_prefix"] and "no space before a plain prompt" in caplog.text
    assert not keys["add_bos_token"] and "adds no marker" in caplog.text
    assert back.encode_chat(HELLO) == tokenizer.encode_chat(HELLO)
    assert through_a_file(metaspace(), tmp_path)[1]["add_space_prefix"]
    assert "a space after each special token" in caplog.text


def test_tokens_that_swallow_spaces_go_by_the_name_phi3_or_are_named(tmp_path, caplog):
    ends = [AddedToken(x, rstrip=True, special=True) for x in ("<|start|>", "<|end|>")]
    (tokenizer := chatty()).backend.add_tokens(ends)
    back, keys = through_a_file(tokenizer, tmp_path)
    assert keys["general.name"] == "Phi3" and not caplog.text
    assert back.encode_chat(HELLO) == tokenizer.encode_chat(HELLO) != chatty().encode_chat(HELLO)
    tokenizer.backend.add_tokens([AddedToken("<mask>", lstrip=True, special=True)])
    assert "general.name" not in through_a_file(tokenizer, tmp_path)[1] and "<mask>" in caplog.text


def test_an_added_token_past_the_embeddings_is_left_out(tmp_path, caplog):
    size = (tokenizer := chatty()).vocab_size
    tokenizer.backend.add_special_tokens(["<image>"])
    export(exportable(tokenizer=tokenizer, vocab_size=size), path := tmp_path / "a.gguf")
    back = ZeroPoint.from_pretrained(path).tokenizer
    assert back.vocab_size == size and "no embedding for <image>" in caplog.text
    assert back.encode_chat(HELLO) == tokenizer.encode_chat(HELLO)
