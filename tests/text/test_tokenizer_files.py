"""Each key and file of a tokenizer that changes ids in transformers is followed, or named."""

import json
import pickle

import pytest
from tokenizers import normalizers

from tests.text.small_tokenizers import CHATML, byte_level, chatty, metaspace, word_piece
from tests.tiny import change_json, tiny_model
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.hub.source import open_source
from zeropoint.text import tokenizer as tokenizer_module
from zeropoint.text.tokenizer_files import load_tokenizer

HI = [{"role": "user", "content": "Hi"}]
TEXTS = ["The Cat</s>the é cat", " the <s> mat</s> a\n", "a <|end|>  <new> <picture>"]


def load(folder):
    return load_tokenizer(open_source(str(folder)))


def old_llama():
    """As TinyLlama's file has it: a normalizer puts a space before each stretch of text."""
    tokenizer = metaspace()
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.backend.normalizer = normalizers.Sequence(steps)
    tokenizer.backend.pre_tokenizer = None
    return tokenizer


def write(folder, make, settings, added=None):
    make().save(folder)
    change_json(folder / "tokenizer_config.json", **settings)
    if added:
        (folder / "added_tokens.json").write_text(json.dumps({added: make().vocab_size}))
    return folder


def stripping_end():
    token = {"content": "<|end|>", "rstrip": True, "normalized": False, "special": True}
    return {"added_tokens_decoder": {str(chatty().encode("<|end|>")[0]): token}}


LLAMA, BERT = {"tokenizer_class": "LlamaTokenizer"}, {"tokenizer_class": "BertTokenizer"}
# A tokenizer, its settings, a token in added_tokens.json, a text, and that text's first tokens.
CASES = {
    "after </s>": (old_llama, LLAMA | {"legacy": False}, None, "</s>t", ["<s>", "</s>", "t"]),
    "legacy": (metaspace, LLAMA | {"legacy": True}, None, "</s>=", ["<s>", "</s>", "▁"]),
    "no space": (metaspace, LLAMA | {"add_prefix_space": False}, None, "t", ["<s>", "t"]),
    "cased": (word_piece, BERT | {"do_lower_case": False}, None, "A", ["[CLS]", "[UNK]"]),
    "own role": (byte_level, {"image_token": "<picture>"}, None, "<picture>", ["<picture>"]),
    "added file": (byte_level, {}, "<new>", "<new>", ["<new>"]),
    "rstrip": (chatty, stripping_end(), None, "<|end|> t", ["<|end|>", "t"]),
}


@pytest.mark.parametrize("case", CASES)
def test_keys_are_followed_and_saved(case, tmp_path):
    *files, text, tokens = CASES[case]
    load(write(tmp_path / "a", *files)).save(tmp_path / "b")
    for tokenizer in (load(tmp_path / "a"), load(tmp_path / "b")):
        assert (
            list(map(tokenizer.backend.id_to_token, tokenizer.encode(text)))[: len(tokens)]
            == tokens
        )


@pytest.mark.peers
@pytest.mark.parametrize("case", CASES)
def test_transformers_gives_the_same_ids(case, tmp_path):
    from transformers import AutoTokenizer

    ours = load(write(tmp_path / "a", *CASES[case][:3]))
    ours.save(tmp_path / "b")
    for theirs in map(AutoTokenizer.from_pretrained, (tmp_path / "a", tmp_path / "b")):
        assert list(map(ours.encode, TEXTS)) == list(map(theirs.encode, TEXTS))


@pytest.mark.parametrize("settings", [{"fix_mistral_regex": True}, {"truncation_side": "left"}])
def test_other_keys_are_named(settings, tmp_path, caplog):
    load(write(tmp_path, byte_level, settings))
    assert f"sets {next(iter(settings))}" in caplog.text


def saved_bert_tokenizer(folder):
    (write(folder, word_piece, BERT) / "config.json").write_text('{"model_type": "bert"}')
    load(folder).save(folder)
    return folder


def test_a_saved_bert_tokenizer_names_token_types(tmp_path):
    settings = json.loads((saved_bert_tokenizer(tmp_path) / "tokenizer_config.json").read_text())
    assert "token_type_ids" in settings.get("model_input_names", [])


@pytest.mark.peers
def test_transformers_gives_token_types_for_a_pair(tmp_path):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(saved_bert_tokenizer(tmp_path))
    assert theirs("a", "a")["token_type_ids"] == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates_are_used_and_survive_a_save_in_place(in_files, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    with_tools = "{{ tools[0].name }} {{ messages[0].content }}"
    if in_files:
        (tmp_path / "chat_template.jinja").write_text(CHATML)
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(with_tools)
    else:
        (tmp_path / "chat_template.jinja").unlink()
        named = {"default": CHATML, "tool_use": with_tools}
        entries = [{"name": name, "template": text} for name, text in named.items()]
        change_json(tmp_path / "tokenizer_config.json", chat_template=entries)
    ZeroPoint.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert (tmp_path / "additional_chat_templates/tool_use.jinja").read_text() == with_tools
    tokenizer = ZeroPoint.from_pretrained(tmp_path).tokenizer
    assert tokenizer.render_chat(HI, tools=[{"name": "dim"}]) == "dim Hi"
    assert tokenizer.render_chat(HI).startswith("<|start|>")


def test_a_template_s_name_is_no_path(tmp_path):
    write(tmp_path, byte_level, {"chat_template": [{"name": "../a", "template": "a"}]})
    with pytest.raises(ZeroPointError, match="plain name"):
        load(tmp_path)


@pytest.mark.parametrize("make", [byte_level, metaspace, word_piece])
def test_a_long_text_in_pieces_has_the_ids_of_the_whole(make, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_CHARACTERS_AT_ONCE", 3001)
    tokenizer, text = make(), " ".join(TEXTS) * 400
    assert tokenizer.encode(text) == tokenizer.backend.encode(text).ids


def test_a_copy_still_splits_special_tokens(tmp_path):
    tokenizer = load(write(tmp_path, chatty, {"split_special_tokens": True}))
    assert len(pickle.loads(pickle.dumps(tokenizer)).encode("<|end|>")) > 1
