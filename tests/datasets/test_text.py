import gzip
import os

import pytest
import zstandard
from reading import read, write

from paddle_quant_plugin import QuantizationError
from paddle_quant_plugin.datasets.files import read_text

SENTENCES = {
    "gbk": "房间太小，隔音很差，不会再来了。",
    "gb18030": "这部电影很好看，演员的表现也很自然。😀",
    "big5": "這部電影很好看，演員的表現也很自然。",
    "shift_jis": "この映画はとても面白かったです。",
    "euc_jp": "部屋が狭くて、少しうるさかった。",
    "euc_kr": "배송이 빨라서 좋았습니다.",
    "cp1251": "Комната была маленькой и шумной.",
    "cp1252": "Le café était très bon – “parfait”.",
    "utf-8": "Größe, 大小, размер",
    "utf-8-sig": "Größe, 大小, размер",
    "utf-16": "Größe, 大小, размер",
    "utf-16-le": "The size is 大小 in Chinese.",
    "utf-32": "Größe, 大小, размер",
}
ENGLISH = "A line of plain English, with nothing else in it.\n"


@pytest.mark.parametrize("encoding", SENTENCES)
@pytest.mark.parametrize("count", [1, 5000])
def test_the_encoding_is_detected(tmp_path, encoding, count):
    text = f"{SENTENCES[encoding]}\n" * count
    path = write(tmp_path / "data.txt", text.replace("\n", "\r\n"), encoding)
    assert read_text(path) == text


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "cp1251", "cp1252"])
def test_a_little_foreign_text_after_a_megabyte_of_english(tmp_path, encoding):
    text = ENGLISH * 20_000 + f"{SENTENCES[encoding]}\n{ENGLISH * 50}" * 3
    assert read_text(write(tmp_path / "data.txt", text, encoding)) == text


@pytest.mark.parametrize("text", ["", "plain", "\x1b[31mred\x1b[0m", "x +AGEAYgBj- y", '<meta charset="gbk"> café'])
def test_utf_8_that_looks_like_something_else(tmp_path, text):
    assert read_text(write(tmp_path / "data.txt", text)) == text


def test_only_a_guessed_code_page_is_announced(tmp_path, caplog):
    path = write(tmp_path / "data.txt", SENTENCES["gbk"], "gbk")
    read_text(path, "gbk")
    read_text(write(tmp_path / "clean.txt", SENTENCES["gbk"]))
    assert caplog.messages == []
    read(path)
    assert caplog.messages == [f"Reading {path} as gb18030. If that is wrong, name its encoding with --encoding."]


def test_a_named_encoding_is_used(tmp_path):
    path = write(tmp_path / "data.csv", "text,label\nZażółć gęślą jaźń,1\n", "cp1250")
    assert read(path, encoding="cp1250") == [("Zażółć gęślą jaźń", 1)]
    with pytest.raises(QuantizationError, match=r"line 2: this is not text in utf-8\. .* --encoding"):
        read(path, encoding="utf-8")


@pytest.mark.parametrize("encoding", ["utf-9", "hex"])
def test_an_unknown_encoding(tmp_path, encoding):
    with pytest.raises(QuantizationError, match=f"no text encoding '{encoding}'"):
        read_text(write(tmp_path / "data.txt", "a"), encoding)


@pytest.mark.parametrize(("count", "damage"), [(1000, b"caf\xe9\n"), (2, "好".encode()[:2])])
def test_damaged_utf_8_is_reported_at_its_line(tmp_path, count, damage):
    path = tmp_path / "data.txt"
    path.write_bytes(f"{SENTENCES['gbk']}\n".encode() * count + damage)
    with pytest.raises(QuantizationError, match=f"line {count + 1}: this is not text in utf-8"):
        read_text(path)


@pytest.mark.parametrize(("suffix", "compress"), [(".gz", gzip.compress), (".zst", zstandard.compress)])
def test_compressed_files_whole_joined_and_cut(tmp_path, suffix, compress):
    path = tmp_path / f"data.jsonl{suffix}"
    first = compress(b'{"text": "one"}\n')
    second = compress(b'{"text": "two"}\n')
    path.write_bytes(first + second)
    assert read(path) == [("one", None), ("two", None)]
    path.write_bytes(first + second[:-10])
    with pytest.raises(QuantizationError, match="Cannot read"):
        read(path)


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(QuantizationError, match="no regular file"):
        read(tmp_path / "pipe")


def test_a_whole_file_has_a_limit(tmp_path):
    with pytest.raises(QuantizationError, match="over 16,000,000 characters"):
        read_text(write(tmp_path / "data.txt", ENGLISH * 330_000))
