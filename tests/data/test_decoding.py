"""Encodings that are recognised, those that must be named, and damaged files."""

import gzip
import tracemalloc

import pytest

from zeropoint import ZeroPointError
from zeropoint.data import read_texts
from zeropoint.data.files import open_inputs, select_data

ENGLISH = "The ferry leaves the harbour at seven, and is back before dark.\n"
RUSSIAN = "Паром уходит из гавани в семь часов и возвращается до темноты.\n"
OTHER_TEXTS = {
    "cp1251": RUSSIAN,
    "cp1253": "Το πλοίο φεύγει από το λιμάνι στις επτά και γυρίζει πριν νυχτώσει.\n",
    "shift_jis": "フェリーは七時に港を出て、暗くなる前に戻ります。\n",
    "gbk": "渡轮七点离开港口，天黑以前回来。\n",
}


def read(path, content, encoding=None):
    path.write_bytes(content)
    return "".join(read_texts(select_data(path, encoding=encoding)))


@pytest.mark.parametrize("last", ["café", "5 €", "£5", "it’s", "“so”", "Zoë", "25°C", "é"])
@pytest.mark.parametrize("lines", [0, 5000])
def test_windows_1252_whose_only_accent_is_at_the_end(tmp_path, last, lines):
    text = ENGLISH * lines + f"It is {last}"
    assert read(tmp_path / "a.txt", text.encode("cp1252")) == text


@pytest.mark.parametrize("text", ["", "BMW für alle", "\x1b[1m\x07", "+AGE- ~{a~}", "🦙", RUSSIAN])
def test_utf8_is_read_whatever_it_looks_like(tmp_path, text):
    assert read(tmp_path / "a.txt", text.encode()) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("name,city\n" + "José,Málaga\n" * 500, "cp1252"),
        ("id,text\n1,déjà vu\n2,über\n", "cp1252"),
        ("Größe: 10 µm, 20 °C", "cp1252"),
        ("BMW lines.\n" * 5 + "Café", "cp1252"),
        ("Price £5, £6, £7\n" * 20, "utf-16-le"),
        ("Price £5, £6, £7\n" * 20, "utf-16-be"),
    ],
    ids=range(6),
)
def test_files_that_a_detector_finds_hard(tmp_path, text, encoding):
    assert read(tmp_path / "a.txt", text.encode(encoding)) == text


def test_a_guess_is_called_one(tmp_path):
    (tmp_path / "a.txt").write_bytes("Un café, s'il vous plaît".encode("cp1252"))
    assert "guess" in open_inputs(tmp_path)[0][0].encoding
    assert open_inputs(select_data(tmp_path, encoding="windows-1252"))[0][0].encoding == "cp1252"


def test_another_latin_code_page_is_named(tmp_path):
    text = "Prom wypływa z portu o siódmej i wraca, zanim się ściemni. Często się spóźnia.\n"
    assert read(tmp_path / "a.txt", text.encode("cp1250"), "cp1250") == text
    assert "a guess, and cp1250 fits too" in open_inputs(tmp_path)[0][0].encoding


@pytest.mark.parametrize("encoding", OTHER_TEXTS)
def test_other_encodings_are_read_only_when_named(tmp_path, encoding):
    text = OTHER_TEXTS[encoding]
    with pytest.raises(ZeroPointError, match=r"line 1: .*set encoding.*likeliest"):
        read(tmp_path / "a.txt", text.encode(encoding))
    assert read(tmp_path / "a.txt.gz", gzip.compress(text.encode(encoding)), encoding) == text


@pytest.mark.parametrize(
    ("saved", "named"),
    [("utf-8", "cp1251"), ("utf-16", "cp1251"), ("utf-16", "utf-16-le"), ("utf-8-sig", "UTF8")],
)
def test_unicode_stays_unicode_when_an_encoding_is_named(tmp_path, saved, named):
    assert read(tmp_path / "a.txt", RUSSIAN.encode(saved), named) == RUSSIAN


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (lambda: "Le café\n".encode("cp1252") * 9 + "Le thé\n".encode(), None, "line 1: .*UTF-8"),
        (lambda: "Le thé\n".encode() * 20_000 + b"caf\xe9.", None, "line 20001: .*UTF-8"),
        (lambda: b"Le caf\xe9\n" * 20_000 + "thé\n".encode() * 500, None, "line 1: .*UTF-8"),
        (lambda: "one\nété".encode()[:-1], None, "line 2: this is not valid UTF-8"),
        (lambda: b"one\ncaf\xe9 noir", "utf-8", "line 2: this is not valid UTF-8"),
        (lambda: b"one\ncaf\xe9 noir", "ascii", "line 2: this is not valid ascii"),
        (lambda: ENGLISH.encode(), "utf-16", "not valid UTF-16"),
        (lambda: ENGLISH.encode("utf-32-le"), "utf-16-le", "line 1: this has a zero byte"),
    ],
)
def test_damaged_and_mixed_files_are_refused(tmp_path, content, encoding, message):
    with pytest.raises(ZeroPointError, match=f"{message}.*set encoding"):
        read(tmp_path / "a.txt", content(), encoding)


@pytest.mark.parametrize("name", ["klingon", "", "base64", "idna", "a\0", 8])
def test_the_name_must_be_a_text_encodings(name):
    with pytest.raises(ZeroPointError, match="encoding must"):
        select_data(["A text."], encoding=name)


def test_memory_does_not_grow_with_the_file(tmp_path):
    line = "Le bac quitte le port à sept heures, et revient déjà avant la nuit.\n"
    read(tmp_path / "a.txt", line.encode("cp1252"))  # Loads chardet's tables.
    (tmp_path / "a.txt").write_bytes(line.encode("cp1252") * 300_000)
    tracemalloc.start()
    try:
        length = sum(map(len, read_texts(tmp_path)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert length == len(line) * 300_000 and peak < length / 5
