import pytest

from tests.text.small_tokenizers import CORPUS
from zeropoint.base.errors import ZeroPointError
from zeropoint.data import read_texts
from zeropoint.hub.source import open_source
from zeropoint.text.new_tokenizer import train_tokenizer
from zeropoint.text.tokenizer_files import load_tokenizer


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_round_trip_through_files(kind, tmp_path):
    trained = train_tokenizer(iter(CORPUS), kind, 300)
    trained.save(tmp_path)
    loaded = load_tokenizer(open_source(str(tmp_path)))
    ids = loaded.encode(CORPUS[0] + "<|endoftext|>")
    assert ids == [*trained.encode(CORPUS[0]), 0]
    assert loaded.eos_token_id == 0
    assert loaded.decode(ids) == CORPUS[0]
    assert loaded.vocab_size <= 300


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_training_twice_gives_the_same_tokenizer(kind):
    first, second = (train_tokenizer(CORPUS, kind, 300).backend.to_str() for _ in range(2))
    assert first == second


def test_unseen_characters_are_marked_and_reported_once(caplog):
    tokenizer = train_tokenizer(["ab \n"], "char")
    assert tokenizer.vocab_size == 6
    assert tokenizer.decode(tokenizer.encode("aéüb")) == "a\ufffd\ufffdb"
    tokenizer.encode("ç")
    assert [("'é'" in message) for message in caplog.messages] == [True]


def test_small_character_vocabulary_keeps_the_commonest(caplog):
    tokenizer = train_tokenizer(["abbccc"], "char", 4)
    assert "leaves out the rarest 1" in caplog.text
    assert tokenizer.decode(tokenizer.encode("abc")) == "\ufffdbc"


def test_bpe_merges_and_encodes_anything():
    tokenizer = train_tokenizer(CORPUS, "bpe", 340)
    assert len(tokenizer.encode(" cat")) == 1
    assert tokenizer.decode(tokenizer.encode("🦙\x00é")) == "🦙\x00é"


@pytest.mark.parametrize(
    ("kind", "size", "message"),
    [
        ("word", 300, "char"),
        ("bpe", 100, "from 257"),
        ("char", 0, "from 3"),
        ("char", 9, "no text"),
    ],
)
def test_bad_requests(kind, size, message):
    with pytest.raises(ZeroPointError, match=message):
        train_tokenizer([""], kind, size)


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_errors_in_the_data_come_through(kind, tmp_path):
    with pytest.raises(ZeroPointError, match="no file or folder"):
        train_tokenizer(read_texts(tmp_path / "absent.txt"), kind)
