"""Everything in a data folder is read or named."""

import json
import os

import pytest

from tests.text.small_tokenizers import chatty
from zeropoint import ZeroPointError
from zeropoint.data import load_examples, read_texts
from zeropoint.data.files import select_data, training_data


def fill(folder, names):
    """Files whose text is their own name."""
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(name) if name.endswith(".jsonl") else name)
    return folder


def names(data):
    return " ".join(read_texts(data))


def notices(data, caplog):
    load_examples(data, chatty(), seq_len=64)
    return [line for line in caplog.text.splitlines() if "Not read" in line]


def test_order_and_readmes(tmp_path):
    with pytest.raises(ZeroPointError, match="has no file ending in"):
        names(tmp_path)
    assert names(fill(tmp_path, "README.md .DS_Store")) == "README.md"
    fill(tmp_path, "b.md a/z.txt .git/c.txt ._b.md photo.png")
    assert names([str(tmp_path)]) == "README.md a/z.txt b.md"
    assert names(fill(tmp_path, "rows.jsonl")) == "a/z.txt b.md rows.jsonl"


@pytest.mark.parametrize("others", ["data/train.feather", "rows.xlsx LICENSE.txt README.de.md"])
def test_a_readme_does_not_stand_in_for_unreadable_data(tmp_path, others):
    with pytest.raises(ZeroPointError, match=f"(?s)no file ending in.*{others.split()[0]}"):
        names(fill(tmp_path, f"README.md {others}"))


def test_a_file_named_history_is_data(tmp_path):
    fill(tmp_path, "train/history.jsonl train/maths.jsonl")
    assert names(tmp_path) == "train/history.jsonl train/maths.jsonl"


def test_linked_subfolders_are_read_once(tmp_path, caplog):
    data = fill(tmp_path, "data/z/a.txt elsewhere/b.txt private.txt") / "data"
    links = {"more": "../elsewhere", "latest": "z", "z/top": "..", "up": "..", "self": "self"}
    for name, target in links.items():
        (data / name).symlink_to(target)
    assert names(data) == "elsewhere/b.txt data/z/a.txt"
    said = "".join(notices(data, caplog))
    assert all(str(data / name) in said for name in ("latest", "z/top", "up", "self"))


def test_what_is_not_read_is_named(tmp_path, caplog):
    fill(tmp_path, "a.jsonl README.md .old.jsonl b.png model/model.safetensors model/notes.txt")
    (fill(tmp_path, "run/notes.txt") / "run/history.jsonl").write_text('{"step": 1, "loss": 2}\n')
    os.mkfifo(tmp_path / "pipe.txt")
    assert names(tmp_path) == "a.jsonl"
    said = "".join(notices(tmp_path, caplog))
    left = {path for path in tmp_path.iterdir() if str(path) not in said}
    assert left == {tmp_path / "a.jsonl"}


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("train.jsonl", "valid.jsonl", "test.jsonl"),
        ("extra.txt wiki.train.txt", "wiki.val.txt", "wiki.test.txt"),
        ("d/train-0-of-2.jsonl d/train-1-of-2.jsonl", "d/validation-0.jsonl", "d/test-0.jsonl"),
        ("Training/blood_test.txt", "Dev/a.md", "Testing/a.txt"),
        ("qaTrain1.jsonl", "QA_EVAL.jsonl", "testset.jsonl"),
        ("rows.jsonl", "dev.jsonl", "test.jsonl"),
        ("training_data/train.jsonl", "training_data/valid.jsonl", "training_data/test.jsonl"),
        ("my_train/a.jsonl", "my_train/a_val.jsonl", "my_train/a_test.jsonl"),
        ("train_data/blood_test.jsonl", "dev_data/a.jsonl", "test_data/train_times.jsonl"),
    ],
)
def test_splits(tmp_path, caplog, train, validation, test):
    fill(tmp_path, f"README.md {train} {validation} {test}")
    training, held_out = training_data(tmp_path, None, None)
    assert (names(training), names(held_out)) == (train, validation)
    assert f"(the test split): {tmp_path / test}" in "".join(notices(training, caplog))
    assert names(select_data(tmp_path, "test")) == test
    assert set(names(tmp_path).split()) == {*train.split(), validation, test}


@pytest.mark.parametrize(
    "files",
    [
        "contest.txt restraint.txt",
        "dev/a.txt notes.txt test.txt",
        "testing.md training.md",
        "dev_questions.jsonl sales_questions.jsonl",
        "test.jsonl",
    ],
)
def test_names_that_are_not_splits(tmp_path, files):
    data = fill(tmp_path / "train", files)
    assert names(select_data(data, "train")) == names(select_data(data, "test")) == files


def test_other_validation_data_leaves_the_folders_out(tmp_path, caplog):
    fill(tmp_path, "train.jsonl valid.jsonl")
    assert training_data(tmp_path, None, None, use_validation_files=False)[1] is None
    training, held_out = training_data(tmp_path, ["Another text."], None)
    assert (names(training), names(held_out)) == ("train.jsonl", "Another text.")
    assert "valid.jsonl" in "".join(notices(training, caplog))
    assert names(training_data(tmp_path, tmp_path, None)[1]) == "valid.jsonl"
    assert names(select_data(tmp_path, "test")) == "valid.jsonl"


def test_held_out_files_are_trained_on_only_by_name(tmp_path):
    files = sorted(fill(tmp_path, "test.jsonl valid.jsonl").iterdir())
    with pytest.raises(ZeroPointError, match="only validation and test files"):
        select_data(tmp_path, "train")
    assert names(select_data(files, "train")) == "test.jsonl valid.jsonl"


@pytest.mark.parametrize("held_out", ["test.jsonl", "qa_valid.jsonl"])
def test_unreadable_training_files_leave_the_others_held_out(tmp_path, held_out):
    fill(tmp_path, f"train.xlsx {held_out}")
    with pytest.raises(ZeroPointError, match=r"(?s)only validation and test files.*train\.xlsx"):
        select_data(tmp_path, "train")
    assert names(select_data(tmp_path, "test")) == held_out


@pytest.mark.parametrize(
    ("plain", "doubtful"),
    [
        ("data.jsonl", "data_test.jsonl data_val.jsonl"),
        ("train_sft.jsonl", "tests.jsonl validate.jsonl"),
    ],
)
def test_training_files_that_look_held_out_are_named(tmp_path, plain, doubtful):
    (note,) = select_data(fill(tmp_path, f"{plain} {doubtful}"), "train").notes
    assert all(name in note for name in doubtful.split()) and plain not in note
    assert not select_data(tmp_path).notes


def test_a_data_set_s_description_is_not_data(tmp_path, caplog):
    (fill(tmp_path, "train.jsonl") / "dataset_info.json").write_text('{"features": {}}')
    assert "dataset_info.json" in "".join(notices(tmp_path, caplog))


def test_validating_on_a_training_file_gets_a_notice(tmp_path, caplog):
    first, second = sorted(fill(tmp_path, "a.jsonl b.jsonl").iterdir())
    training_data(first, second, None)
    assert not caplog.text
    training_data(tmp_path, tmp_path / ".." / tmp_path.name / "b.jsonl", None)
    assert f"Training and validating on {second}:" in caplog.text
