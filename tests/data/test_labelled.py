import json

import numpy as np
import pytest

from tests.models.bert.samples import load
from zeropoint import ZeroPointError
from zeropoint.data.labelled import load_labelled, read_row_texts


@pytest.fixture(scope="module")
def tokenizer():
    return load("plain").tokenizer


def pairs(data, tokenizer, seq_len=20, **options):
    examples, names = load_labelled(data, tokenizer, seq_len=seq_len, **options)
    return [(ids.tolist(), names[labels[-1]]) for ids, labels in examples]


def written(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("a.csv", "text,label\nab,1\ncd,2\n", {}),
        ("a.csv", "\ufeffLabel;Text\r\n 1 ;ab\r\n;\r\n2.0;cd\r\n", {}),
        ("a.csv", "Export\n\n,review,stars\n0,ab,1\n1,cd,2\n", {"label_column": "Stars"}),
        (
            "a.tsv",
            "id\tbody\tkind\n7\tab\t1\n8\tcd\t2",
            {"text_column": "body", "label_column": "kind"},
        ),
        ("a.jsonl", '{"text": "ab", "topic": 1}\n{"text": "cd", "topic": 2.0}', {}),
        (
            "a.json",
            json.dumps(
                [{"sentence": t, "label": n, "idx": 0} for t, n in [("ab", "1"), ("cd", 2)]]
            ),
            {},
        ),
    ],
)
def test_every_form_gives_the_same_rows(name, text, columns, tokenizer, tmp_path):
    found = pairs(written(tmp_path, name, text), tokenizer, **columns)
    assert found == [(tokenizer.encode("ab"), "1"), (tokenizer.encode("cd"), "2")]


def test_labels_that_are_numbers_keep_their_numbers(tokenizer):
    rows = [{"text": "a", "label": n} for n in np.arange(12)[::-1]]
    assert load_labelled(rows, tokenizer, seq_len=9)[1] == [str(n) for n in range(12)]


@pytest.mark.parametrize("other", ["thé vert.", "ｔｈé vert", "the\u0301 vert", "thé\xa0vert"])
def test_labels_that_look_alike_are_named(other, tokenizer, caplog):
    rows = [{"text": "a", "cate\u0301gorie": label} for label in ("thé vert", other)]
    assert len(load_labelled(rows, tokenizer, seq_len=9, label_column="Catégorie")[1]) == 2
    assert "are kept apart" in caplog.text


def test_what_is_skipped_or_cut_is_counted(tokenizer, caplog):
    cells = [("a b c d", "x"), ("a", None), (" ", "x"), ("b", float("nan")), ("a b c", "X")]
    found = pairs([{"text": text, "label": label} for text, label in cells], tokenizer, 4)
    assert found == [(tokenizer.encode("a b"), label) for label in "xX"]
    for words in ("2 rows cut to 4 tokens", "3 rows skipped", "letter case", "only one row"):
        assert words in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "text,label\na,x\nb,x\n", "at least two"),
        ("a.csv", "text,label\n", "no row"),
        ("a.csv", "text,kind,topic\na,x,y\n", "text,kind,topic.*label_column"),
        ("a.csv", "text,label\n" + "".join(f"a,{n}\n" for n in range(21)), "label of its own"),
        ("a.jsonl", '{"text": "a", "label": ["x", "y"]}', "line 1: the label must be one"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}', "line 2: expected"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b", "id": 7}', "line 2: expected"),
        ("a.csv", "Ticket ID,label\n1,x\n2,y\n", "text_column"),
        ("a.csv", "kind,body\ntext,Hello\nimage,Cat\nsound,Hum\n", "text_column"),
        ("a.txt", "Some text", "plain text"),
    ],
)
def test_unusable_data_is_explained(name, text, message, tokenizer, tmp_path):
    with pytest.raises(ZeroPointError, match=message):
        pairs(written(tmp_path, name, text), tokenizer)


@pytest.mark.parametrize(
    ("name", "text", "texts"),
    [
        ("a.txt", "one\r\n\r\ntwo\u2028three\n", ["one", "two\u2028three"]),
        ("a.csv", 'id,text\n1,"a, b"\n2,\n3,c\n', ["a, b", "", "c"]),
        ("a.json", '["a", {"text": null}, "b"]', ["a", "", "b"]),
        ("a.csv", 'text\nfirst\n""\nthird\n', ["first", "", "third"]),
        ("a.csv", "text,note\na,x\n,\n\nb,y\n", ["a", "", "b"]),
        ("a.jsonl", '"a"\nnull\n"b"', ["a", "", "b"]),
    ],
)
def test_texts_to_embed(name, text, texts, tmp_path, caplog):
    assert read_row_texts(written(tmp_path, name, text)) == texts
    assert ("1 row kept with an empty text" in caplog.text) == ("" in texts)
