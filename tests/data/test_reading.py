"""Reading the text, rows and columns of files and lists."""

import copy
import csv
import gzip
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.strategies import json_values
from tests.text.small_tokenizers import chatty
from zeropoint.base.errors import ZeroPointError
from zeropoint.data import Columns, json_rows, load_examples, read_texts, table_rows
from zeropoint.data.decoding import TextFile
from zeropoint.data.report import Report
from zeropoint.data.rows import read_rows

TEXTS = ["Café, or tea?", 'Say "no";\ntwice', "Price?", "5 €"]
ROWS = [{"question": TEXTS[0], "answer": TEXTS[1]}, {"question": TEXTS[2], "answer": TEXTS[3]}]
CSV = 'question,answer\n"Café, or tea?","Say ""no"";\ntwice"\nPrice?,5 €\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my dätä")

    def write(name, content):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    return write


SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32-be": lambda text: text.encode("utf-32-be"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "old-mac-line-ends": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16"), mtime=0),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [("a.CSV", CSV, TEXTS), ("a.jsonl", JSONL, TEXTS), ("a.txt", CSV, [CSV])],
)
def test_encodings_and_line_ends(write, saving, name, text, expected):
    path = write(name + ".gz" * (saving == "gzip"), SAVINGS[saving](text))
    assert list(read_texts(path)) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'sep=;\nQuestion;ANSWER\nCafé, or tea?;"Say ""no"";\ntwice"\nPrice?;5 €'),
        ("a.csv", "My questions, 2024\n,\n" + CSV + "\n,\n  \n"),
        (
            "a.csv",
            'id, question, answer\n1, "Café, or tea?", "Say ""no"";\ntwice"\n2, Price? , 5 €',
        ),
        ("a.csv", "```csv\n" + CSV + "```\n"),
        ("a.csv", CSV.replace("Price", "\ufeffquestion,answer\nPrice") + "\x1a"),
        (
            "a.tsv",
            '\tquestion\tanswer\t\n0\tCafé, or tea?\t"Say ""no"";\ntwice"\n1\tPrice?\t5 €\t\t',
        ),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", JSONL),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("a.jsonl", "// exported\n```\n\n" + JSONL.replace("}\n", "},\n\ufeff") + "```"),
        ("a.jsonl", '{"question": "No answer?"}\nnull\n{"question": "Q", "answer": " "}\n' + JSONL),
        ("rows", JSONL),
    ],
)
def test_files_as_people_save_them(write, name, content):
    assert list(read_texts(write(name, content))) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '{"text": "a\u2028b\x85c"}\n', ["a\u2028b\x85c"]),
        ("a.csv", "\ufefftext\nyes, and no\n", ["yes, and no"]),
        ("a.csv", "prompt,completion\nQ:, yes\n", ["Q:", " yes"]),
        ("a.tsv", 'id\ttext\n1\t"Stop," he said\n2\t"open\n', ['"Stop," he said', '"open']),
        ("a.json", '["one", "two"]', ["one", "two"]),
        ("a.csv", "Report, final\ntext,id\nHi,1\n", ["Hi"]),
        ("a.csv", "Author,Ann\n\ntext,id\nHi,1\n", ["Hi"]),
        ("a.csv", "Author,Ann\nquestion,answer\nQ,A\n", ["Q", "A"]),
        ("a.tsv", 'prompt\tcompletion\nQ\t"def f():\n\treturn 1"\n', ["Q", "def f():\n\treturn 1"]),
        ("a.csv", "text\na\x1fb\n", ["a\x1fb"]),
    ],
)
def test_text_comes_back_intact(write, name, content, expected):
    assert list(read_texts(write(name, content))) == expected


@pytest.mark.parametrize(
    "content",
    [
        "id,type,body\n1,text,Hello\n2,text,Bye\n",
        "type,body\nimage,cat.png\ntext,Hello\ntext,Bye\n",
        "id,type,body\n\n1,text,Hello\n\n2,text,Bye\n",
        ",type,body\n0,text,Hello\n1,text,Bye\n",
        "id;body\n1;Pictures, text, sound\n2;Bye, for now\n",
        "Export\nid\tkind\trole\n1\tquestion\tanswer\n2\tHi\tBye\n",
    ],
)
def test_a_row_is_not_taken_for_the_header(write, content):
    with pytest.raises(ZeroPointError, match="no columns to train on"):
        list(read_texts(write("a.csv", content)))


def test_quoted_spaces_are_kept_under_a_padded_header(write):
    content = 'prompt, completion\n"Capital: ", " Paris"\n"Say ""a""\nnow", " b "\n one , two \n'
    expected = ["Capital: ", " Paris", 'Say "a"\nnow', " b ", "one", "two"]
    assert list(read_texts(write("a.csv", content))) == expected


def test_tsv_rows_are_not_joined_by_stray_quotes(write):
    path = write("a.tsv", 'prompt\tcompletion\n"Hi\tHello\nAge?\t7\nHeight?\t5"\n')
    assert list(read_texts(path)) == ['"Hi', "Hello", "Age?", "7", "Height?", '5"']


@pytest.mark.parametrize(
    ("name", "content"), [("a.tsv", 'text\n"Hi\nAge\n5"\n'), ("a.csv", 'text,n\n"Hi,1\n5",2\n')]
)
def test_rows_that_quotes_may_have_joined_are_reported(write, caplog, name, content):
    assert len(load_examples(write(name, content), CHATTY, seq_len=64)) == 1
    assert "1 row joined by quotes from lines that could each be a row" in caplog.text


def test_tsv_of_one_column_has_ordinary_quotes(write):
    assert list(read_texts(write("a.tsv", 'text\n"Hello," he said.\n'))) == ['"Hello," he said.']
    with pytest.raises(ZeroPointError, match="line 2: the quotes") as error:
        list(read_texts(write("a.csv", 'text\n"Hello," he said.\n')))
    assert str(error.value).isprintable()


@pytest.mark.parametrize(
    "completion",
    ["3.50", "1E5", "0.1234567890123456789", "true", '{"é": [3.50, null], "b": {"c": "\\n"}}'],
)
def test_a_json_completion_is_learned_as_written(write, completion):
    path = write("a.jsonl", f'{{"prompt": "Q", "completion": {completion}}}')
    assert list(read_texts(path)) == ["Q", completion]


def test_numbers_inside_a_row_stay_numbers(write):
    file = TextFile(write("a.jsonl", '{"arguments": {"level": 3.50}}'))
    [row] = read_rows(file, lambda names: True, Report("a.jsonl"))
    assert json.dumps(copy.deepcopy(row.values)) == '{"arguments": {"level": 3.5}}'


def test_long_cell_whose_only_accent_is_at_the_end(write):
    text, limit = "a" * 140_000 + "é", csv.field_size_limit()
    assert "".join(read_texts(write("a.csv", f"text\n{text}".encode("cp1252")))) == text
    assert csv.field_size_limit() == limit


def test_locale_is_not_used(write):
    code = "import sys, zeropoint.data as d; print(ascii(list(d.read_texts(sys.argv[1]))))"
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", code, write("a.txt", "é")]
    assert subprocess.check_output(command, env=os.environ | locale).strip() == rb"['\xe9']"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "é\n".encode() + b"caf\xe9", "line 2: this is not valid UTF-8"),
        ("a.txt", "ok\nПривет мир".encode("cp1251"), "line 2: this is not valid UTF-8"),
        ("a.txt", "ab\ncd".encode("utf-16")[:-1], "line 2: this is not valid UTF-16"),
        ("a.txt", "one\ntwo\0", "line 2: this has a zero byte"),
        ("a.xlsx", b"PK\x03\x04", "Office document"),
        ("a.txt.gz", gzip.compress(CSV.encode(), mtime=0)[:-12], "unfinished gzip"),
        ("a.csv", "text,label\nfine,1\nyes, and no,2\n", "line 3: this row has 3 cells"),
        ("a.csv", 'text,label\nfine,1\n"open,2\nmore,3\n', "line 3: the quotes"),
        ("a.csv", "text,text\na,b\n", "line 1: the header has more than one column named 'text'"),
        ("a.csv", "Text,TEXT\na,b\n", "could both be 'text'"),
        ("a.csv", "title,body\na,b\n", "'title,body'.*text_column"),
        ("a.jsonl", '{"title": "a", "body": "b"}', "line 1 has 'title', 'body'.*text_column"),
        ("a.jsonl", JSONL + "{'text': 'a'}\n" + JSONL, "line 3: this row is not valid JSON"),
        ("a.jsonl", JSONL + '{"text": "cut', "line 3: .*unterminated"),
        ("a.json", json.dumps(ROWS)[:-1], "cut short"),
        ("a.json", '[\n{"text": "a"},\n7]', "line 3, row 2: a row must be"),
        ("a.jsonl", '{"text": ["a"]}', "line 1: the text must be a string"),
        ("a.jsonl", '{"text": "\\ud83e"}', "line 1: .*half of a character"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "line 1: message 1 must have"),
        ("a.jsonl", '{"text": "a", "x": ' + "[" * 64 + "]" * 64 + "}", "limit of 64 levels"),
        ("a.jsonl", '{"x": ' + "[" * 200_000, "limit of 64 levels"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_faults_name_the_file_line_and_cause(write, name, content, message):
    path = write(name, content)
    with pytest.raises(ZeroPointError, match=message) as error:
        list(read_texts(path))
    assert str(path) in str(error.value)


@pytest.mark.parametrize(
    ("module", "name", "start"),
    [(json_rows, "a.jsonl", '\n{"text": "'), (table_rows, "a.csv", "text\n")],
)
def test_row_length_is_limited(write, monkeypatch, module, name, start):
    monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 100_000)
    with pytest.raises(ZeroPointError, match=r"line 2: .*limit of 100,000"):
        list(read_texts(write(name, start + "a" * 300_000)))


def test_the_lines_of_a_row_are_limited(write, monkeypatch):
    monkeypatch.setattr(table_rows, "MAX_VALUES", 100)
    with pytest.raises(ZeroPointError, match=r"line 2: .*limit of 100 delimiters or line breaks"):
        list(read_texts(write("a.csv", 'text\n"' + "a\n" * 200 + '"')))


CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"instruction": "Q", "input": "x", "output": "A", "text": "all"}, {}, ["Q\n\nx", "A"]),
        ({"instruction": "Q", "input": float("nan"), "output": 4}, {}, ["Q", "4"]),
        ({"input": "Q", "output": "A", "system": "S"}, {}, ["S", "Q", "A"]),
        ({"messages": np.array(CHAT)}, {}, ["Q", "A"]),
        ({"messages": json.dumps(CHAT)}, {}, ["Q", "A"]),
        ({"messages": [{"role": "user", "content": None}, CHAT[1]]}, {}, []),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, {}, ["Q", "A"]),
        ({"conversations": [{"from": "human", "value": [{"text": "Q"}]}]}, {}, ["Q"]),
        ({"Review Body": "B", "text": "T"}, {"text": "review_body"}, ["B"]),
        ({"en": "Q", "fr": "A", "input": "x"}, {"prompt": "en", "completion": "fr"}, ["Q", "A"]),
        ({"question": "Q", "answer": "A", "steps": "S"}, {"completion": "steps"}, ["Q", "S"]),
    ],
)
def test_columns(row, columns, expected):
    assert list(read_texts([row], Columns(**columns))) == expected


def test_a_mistyped_column_does_not_fall_back():
    with pytest.raises(ZeroPointError, match=r"has 'text'.*'txet'"):
        list(read_texts([{"text": "a"}], Columns(text="txet")))
    with pytest.raises(ZeroPointError, match="not both"):
        Columns(text="a", prompt="b")


def test_rows_can_be_read_for_other_columns(write):
    file = TextFile(write("a.csv", "Title\nreview;label\ngood;1\n"))
    rows = read_rows(file, lambda names: "label" in names, Report("a.csv"))
    assert list(rows) == [({"review": "good", "label": "1"}, "line 3")]


@pytest.mark.parametrize(
    "data",
    [
        "Some words that are not a file.",
        ["notes.txt"],
        ["my notes.JSONL", "A real sentence."],
        ["corpus"],
        ["my corpus"],
        ["train", "valid"],
        ["notes.tx"],
        ["data/train", "other things"],
        ["~/my data", "other things"],
        ["C:\\my data", "other things"],
        ["here.txt", "other things"],
        [Path("a long name with no ending at all")],
    ],
)
def test_a_mistyped_path_is_never_text(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("here.txt").write_text("text")
    with pytest.raises(ZeroPointError, match="no file or folder"):
        list(read_texts(data))


@pytest.mark.parametrize(
    "texts",
    [
        ["Hello."],
        ["hello world", "hi"],
        ["the cat sat down"],
        ["你好。"],
        ["a\nb.txt"],
        ["x" * 5000],
    ],
    ids=lambda texts: ascii(texts)[:30],
)
def test_lists_of_texts(texts):
    assert list(read_texts(texts)) == list(read_texts(np.array(texts))) == texts


@pytest.mark.parametrize("data", [None, "", [], {"text": "a"}, [3], [Path(), {"text": "a"}]])
def test_other_data_is_refused(data):
    with pytest.raises(ZeroPointError):
        list(read_texts(data))


ROW_KEYS = ["text", "prompt", "completion", "messages", "tools", "role", "content", "tool_calls"]
CHATTY = chatty()
cells = st.text("a é,;\t\"'\\\n[]{}|#\u2028🦙", min_size=1, max_size=12).filter(str.strip)
pairs = st.lists(st.tuples(cells, cells), min_size=1, max_size=6)


@seeded
@given(pairs, st.sampled_from(",;\t|"), st.booleans(), st.sampled_from(["utf-8", "utf-16"]))
def test_any_table_reads_back(write, rows, delimiter, quote_all, encoding):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=int(quote_all))
    writer.writerows([("prompt", "completion"), *rows])
    path = write("a.csv", text.getvalue().encode(encoding))
    assert list(read_texts(path)) == [cell for row in rows for cell in row]


@seeded
@given(pairs, st.booleans(), st.booleans(), st.sampled_from([None, 2]), st.integers(1, 40))
def test_any_json_reads_back_wherever_chunks_end(write, rows, array, escaped, indent, chunk):
    objects = [{"prompt": a, "x": [-1.5e-9, None, False], "completion": b} for a, b in rows]
    values = [objects] if array else objects
    text = "\n".join(json.dumps(value, ensure_ascii=escaped, indent=indent) for value in values)
    with patch.object(json_rows, "CHUNK_CHARACTERS", chunk):
        assert list(read_texts(write("a.json", text))) == [cell for row in rows for cell in row]


@settings(seeded, max_examples=400)
@given(
    st.sampled_from(
        [("a.csv", CSV), ("a.jsonl", JSONL), ("a.json", json.dumps([{"messages": CHAT}]))]
    ),
    st.integers(0, 110),
    st.integers(0, 20),
    st.binary(max_size=4) | cells.map(str.encode),
)
def test_damaged_files_give_text_or_a_clear_error(write, file, start, length, junk):
    content = file[1].encode()
    path = write(file[0], content[:start] + junk + content[start + length :])
    try:
        assert all(isinstance(text, str) for text in read_texts(path))
    except ZeroPointError as error:
        assert str(path) in str(error)


@settings(seeded, max_examples=300)
@given(st.dictionaries(st.sampled_from(ROW_KEYS), json_values(ROW_KEYS, ["user", "assistant"])))
def test_any_row_is_learned_or_clearly_refused(write, row):
    path = write("a.jsonl", json.dumps(row))
    try:
        assert load_examples(path, CHATTY, seq_len=64).target_count > 0
    except ZeroPointError as error:
        assert str(path) in str(error)


def test_a_second_header_may_reorder_the_columns(write):
    file = write(
        "two.csv", "Question,Answer\nq1,a1\n\nanswer,question\na2,q2\nQuestion,Answer\nq3,a3\n"
    )
    assert list(read_texts(file)) == ["q1", "a1", "q2", "a2", "q3", "a3"]
