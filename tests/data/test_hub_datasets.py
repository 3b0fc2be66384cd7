"""Dataset repos, on the loopback Hub."""

import pytest
from click.testing import CliRunner
from huggingface_hub import ModelCard

from tests.data.test_parquet import write_parquet
from tests.models.bert import samples
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.cli.commands import zeropoint
from zeropoint.data import read_texts
from zeropoint.data.files import select_data, training_data

REPO, ADDRESS = "datasets/me/rows", "hf://datasets/me/rows"


@pytest.fixture
def commit(hub, tmp_path):
    folder = tmp_path / "repo"
    for name in "en/train", "en/validation", "en/test", "de/train":
        write_parquet(folder / f"{name}-00000-of-00001.parquet", [{"text": name}])
    for name in "README.md", ".gitattributes", "photo.png":
        (folder / name).write_text("About the data")
    return hub.add_repo(REPO, folder)


def texts(address, split="train"):
    return list(read_texts(select_data(address, split)))


def downloaded(hub):
    lines = (line for line in hub.requests if line.startswith("GET") and "/resolve/" in line)
    return sorted(line.split("/", 6)[-1].partition("-")[0] for line in lines)


def test_only_the_files_that_are_used_are_downloaded_and_only_once(hub, commit):
    for _ in range(2):
        training, validation = training_data(ADDRESS, None, None)
    assert list(read_texts(training)) == ["de/train", "en/train"] and training.repos == ["me/rows"]
    assert list(read_texts(validation)) == ["en/validation"]
    assert downloaded(hub) == [".gitattributes", "de/train", "en/train", "en/validation"]
    notes = "\n".join(training.notes)
    assert "Training on 2 subsets" in notes and "(the test split): me/rows/en/test-" in notes


@pytest.mark.parametrize(
    ("path", "split", "expected"),
    [
        ("/en", "train", ["en/train"]),
        ("/en/", "test", ["en/test"]),
        ("/de", "test", ["de/train"]),
        ("/en/test-00000-of-00001.parquet", "train", ["en/test"]),
        ("/en/t*", "train", ["en/train"]),
        ("@main/en", None, ["en/test", "en/train", "en/validation"]),
    ],
)
def test_a_path_is_a_folder_a_file_or_a_pattern(path, split, expected, commit):
    assert texts(ADDRESS + path, split) == texts([ADDRESS + path], split) == expected


def test_revisions(hub, commit):
    hub.add_repo(REPO, {"train.jsonl": b'{"text": "new"}'}, revision="refs/convert/parquet")
    hub.add_repo(REPO, {"de/train.txt": b"later"})
    assert texts(f"{ADDRESS}@refs/convert/parquet/train.jsonl") == ["new"]
    assert texts(f"{ADDRESS}/de") == ["de/train", "later"]
    assert texts(f"{ADDRESS}@{commit}/de") == ["de/train"]


@pytest.mark.parametrize("cut_off", ["go_offline", "stop"])
def test_without_the_hub_a_cached_split_does_not_pass_for_another(cut_off, hub, commit):
    texts(ADDRESS, "test")
    getattr(hub, cut_off)()
    assert texts(ADDRESS, "test") == ["en/test"]
    with pytest.raises(ZeroPointError, match=r"de/train.* is not in the cache"):
        texts(ADDRESS)


def test_nor_does_one_that_another_tool_fetched(hub, commit):
    from huggingface_hub import hf_hub_download

    hf_hub_download("me/rows", name := "en/test-00000-of-00001.parquet", repo_type="dataset")
    hub.go_offline()
    assert texts(f"{ADDRESS}/{name}") == ["en/test"]
    with pytest.raises(ZeroPointError, match="no list of the files"):
        texts(ADDRESS)


def test_a_private_dataset_needs_its_token(hub):
    hub.add_repo(REPO, {"rows.jsonl": b'{"text": "secret"}'}, private=True)
    with pytest.raises(ZeroPointError, match=f"Could not open {ADDRESS}: .* private"):
        texts(ADDRESS)
    hub.log_in("me")
    assert texts(ADDRESS) == ["secret"]


def test_a_failed_download_is_tried_again(hub, commit):
    hub.fail(r"GET .*\.parquet", 500)
    assert texts(f"{ADDRESS}/de") == ["de/train"]


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("me/rows", f"For a dataset on the Hub, give {ADDRESS}."),
        ("rows", "give hf://datasets/OWNER/rows."),
        ("hf://me/rows", f"Try {ADDRESS}."),
        ("https://huggingface.co/datasets/me/rows/tree/main", f"Try {ADDRESS}."),
        ("hf://datasets/rows", "address is hf://datasets/OWNER/NAME"),
        (f"{ADDRESS}@../x", "address is hf://datasets/OWNER/NAME"),
    ],
)
def test_a_wrong_address_gets_the_right_one_and_makes_no_request(address, message, hub):
    with pytest.raises(ZeroPointError) as error:
        texts(address)
    assert message in str(error.value) and hub.requests == []


@pytest.mark.parametrize(
    ("path", "message"),
    [("/fr", r"no file or folder 'fr'\. Found there: README"), ("@v2", "no such branch")],
)
def test_what_the_repo_lacks_is_named(path, message, commit):
    with pytest.raises(ZeroPointError, match=message):
        texts(ADDRESS + path)


@pytest.mark.parametrize(
    "command",
    [
        "finetune {base} --dry-run --val-data hf://datasets/me/rows",
        "train --dry-run",
        "eval {base}",
        "embed {bert} --out {base}/vectors.npy",
    ],
)
def test_the_commands_take_an_address(command, base, commit, caplog):
    words = command.format(base=base, bert=samples.REFERENCES / "plain").split()
    result = CliRunner().invoke(zeropoint, [*words, "--data", ADDRESS])
    assert result.exit_code == 0, result.output
    assert f"{ADDRESS}/en/t" in caplog.text and ".parquet: Parquet; text from" in caplog.text


def test_the_card_names_the_dataset_also_after_another_save(base, commit, tmp_path):
    ZeroPoint.from_pretrained(base).finetune(ADDRESS, out=tmp_path / "run", steps=1)
    ZeroPoint.from_pretrained(tmp_path / "run").save_pretrained(tmp_path / "copy")
    for folder in "run", "copy":
        card = ModelCard.load(tmp_path / folder / "README.md")
        assert card.data.datasets == ["me/rows"] and "trained on me/rows\n" in card.text
