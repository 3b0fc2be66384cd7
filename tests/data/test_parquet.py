"""Parquet and Arrow files give what the same rows give in JSONL."""

import datetime
import decimal
import json
import random
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.test_preferences import chat
from tests.text.small_tokenizers import chatty
from tests.tiny import PAIRS, PREFERENCES, write_rows
from zeropoint import ZeroPointError
from zeropoint.data import Columns, arrow_rows, load_examples, read_texts
from zeropoint.data.files import select_data, training_data
from zeropoint.data.labelled import load_labelled, read_row_texts
from zeropoint.data.report import Report
from zeropoint.data.rows import read_rows

TOKENIZER = chatty()


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    properties = {key: {"type": "string"} for key in arguments}
    return {
        "tools": [{"name": name, "parameters": {"properties": properties}}],
        "messages": [*chat("Go"), {"role": "assistant", "content": None, "tool_calls": [call]}],
    }


SETS = {
    "texts": [{"text": "Caf\u00e9 \U0001f999\n"}, {"text": None}, {"text": "Two"}],
    "pairs": PAIRS,
    "history": [PAIRS[0] | {"history": []}, PAIRS[1] | {"history": [["A", "B"]]}],
    "chats": [{"messages": chat("A", "B", "C", "D")}, {"messages": chat("A", None)}],
    "tools": [calling("trip", **{"from": "Oslo"}), calling("say", content="Hi", times=2)],
    "mixed": [PAIRS[0], {"text": "One"}, {"messages": chat("A", "B")}],
    "preferences": [
        {side: chat(row["prompt"], row[side]) for side in ("chosen", "rejected")}
        for row in PREFERENCES
    ],
}


def write_parquet(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path, **options)
    return path


def fingerprint(data, name=""):
    columns = Columns(preferences=name == "preferences")
    return load_examples(data, TOKENIZER, seq_len=999, columns=columns).fingerprint


def rows_of(path):
    [source] = select_data(path).inputs
    return [row.values for row in read_rows(source, bool, Report(path.name))]


@pytest.mark.parametrize("name", SETS)
def test_the_examples_are_those_of_jsonl(name, tmp_path):
    parquet = write_parquet(tmp_path / "rows.parquet", SETS[name], row_group_size=2)
    jsonl = write_rows(tmp_path / "rows.jsonl", SETS[name])
    assert fingerprint(parquet, name) == fingerprint(jsonl, name)


@pytest.mark.peers
@pytest.mark.parametrize("name", SETS)
def test_so_are_those_of_the_files_that_datasets_writes(name, tmp_path):
    import datasets

    jsonl = write_rows(tmp_path / "rows.jsonl", SETS[name])
    rows = datasets.Dataset.from_json(str(jsonl), cache_dir=tmp_path / "cache")
    rows.to_parquet(tmp_path / "rows.parquet")
    datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"seen": True})  # leaves a cache
    expected = fingerprint(jsonl, name)
    assert fingerprint(tmp_path / "rows.parquet", name) == expected
    assert fingerprint(select_data(tmp_path / "saved", "train"), name) == expected


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_files_with_messages_as_json(new, tmp_path):
    rows = [{"messages": row["messages"]} for row in SETS["tools"]]
    texts = pa.array([json.dumps(x) for row in rows for x in row["messages"]], pa.json_())
    table = pa.table({"messages": pa.ListArray.from_arrays([0, 2, 4], texts)})
    with new(tmp_path / "rows.arrow", table.schema) as writer:
        writer.write(table)
    assert rows_of(tmp_path / "rows.arrow") == rows


def test_typed_cells_become_plain_values(tmp_path):
    columns = {
        "day": [datetime.date(2020, 1, 2)],
        "price": [decimal.Decimal("3.50")],
        "share": pa.array([0.1], pa.float32()),
        "kind": pa.array(["a"]).dictionary_encode(),
        "counts": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64())),
    }
    pq.write_table(pa.table(columns), path := tmp_path / "no-ending")
    expected = {"day": "2020-01-02", "price": 3.5, "share": 0.1, "kind": "a", "counts": {"a": 1}}
    assert rows_of(path) == [expected]
    assert list(read_texts(path, Columns(text="price"))) == ["3.50"]


def test_classes_have_their_names_and_an_empty_text_keeps_its_place(tmp_path, caplog):
    features = {"label": {"_type": "ClassLabel", "names": ["sad", "glad"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"text": ["a", "b", "c", None], "label": [1, 0, -1, 0]}, metadata=metadata)
    pq.write_table(table, path := tmp_path / "rows.parquet")
    examples, labels = load_labelled(path, TOKENIZER, seq_len=9)
    assert [labels[found[-1]] for _, found in examples] == ["glad", "sad"]
    assert "2 rows skipped for an empty text or label (first at row 3)" in caplog.text
    assert read_row_texts(path) == ["a", "b", "c", ""]


def test_a_row_group_is_not_held_whole(tmp_path):
    rng = random.Random(0)
    rows = [{"text": rng.randbytes(5000).hex()} for _ in range(2000)]
    path = write_parquet(tmp_path / "rows.parquet", rows, use_dictionary=False, write_batch_size=50)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in read_texts(path)]
    assert len(held) == 2000 and max(held) < path.stat().st_size / 3


def test_a_downloaded_folder(tmp_path, caplog):
    for split in "train", "train_more", "validation", "test", "unsupervised":
        write_parquet(tmp_path / f"data/{split}-00000-of-00001.parquet", [{"text": split}])
    write_parquet(tmp_path / "extra.parquet", [{"text": "copy"}])
    write_rows(tmp_path / "extra.jsonl", [{"text": "extra"}])
    for name in "README.md", "CHANGES.md", "state.json", "dataset_info.json", ".gitattributes":
        (tmp_path / name).write_text("About the data")
    training, validation = training_data(tmp_path, None, None)
    assert list(read_texts(training)) == ["train", "train_more", "extra"]
    assert list(read_texts(validation)) == ["validation"]
    notes = "\n".join(training.notes)
    assert all(x in notes for x in ("2 subsets", "unsupervised split", "CHANGES", "extra.parquet"))
    for path in *tmp_path.glob("data/train*"), *tmp_path.glob("extra.*"):
        path.unlink()
    assert list(read_texts(select_data(tmp_path, "test"))) == ["test"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"prompt,completion\na,b\n", "not Parquet"),
        (lambda data: data.replace(b"Say a", b"Say b"), "is damaged.*checksum"),
        # The footer's last count of 7, that of the row group, becomes 3.
        (lambda data: b"\x16\x06".join(data.rsplit(b"\x16\x0e", 1)), "7 rows.* 3"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(damage, message, tmp_path):
    path = tmp_path / "rows.parquet"
    write_parquet(path, PAIRS, compression="none", write_page_checksum=True)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ZeroPointError, match=rf"rows\.parquet .*{message}"):
        fingerprint(path)


def test_no_changed_byte_gives_another_kind_of_error(tmp_path):
    path, rng, refused = write_parquet(tmp_path / "a.parquet", SETS["tools"]), random.Random(0), 0
    whole = path.read_bytes()
    for place in rng.sample(range(len(whole)), 150):
        path.write_bytes(whole[:place] + rng.randbytes(1) + whole[place + 1 :])
        try:
            list(read_texts(path))
        except ZeroPointError:
            refused += 1
    assert refused > 30


def test_limits_and_repeated_columns(tmp_path, monkeypatch):
    path, deep = tmp_path / "rows.parquet", "x"
    pq.write_table(pa.table([["a"], ["b"]], names=["text", "text"]), path)
    with pytest.raises(ZeroPointError, match="more than one column named 'text'"):
        rows_of(path)
    for _ in range(70):
        deep = {"a": deep}
    with pytest.raises(ZeroPointError, match="nested deeper"):
        rows_of(write_parquet(path, [deep]))
    monkeypatch.setattr(arrow_rows, "MAX_ROW_CHARACTERS", 100)
    with pytest.raises(ZeroPointError, match="row 2: this row is longer than the limit"):
        rows_of(write_parquet(path, [{"text": "a" * 90}, {"text": "b" * 200}]))


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "rows.parquet", PAIRS)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ZeroPointError, match=r"rows\.parquet needs pyarrow.*\[parquet\]"):
        fingerprint(path)
