import csv
import gzip
import io
import json

import numpy as np
import paddle
import pyarrow
import pyarrow.parquet
import pytest
from reading import read, samples

from paddle_quant_plugin import QuantizationError
from paddle_quant_plugin.datasets.samples import TokenSample, summarize_samples

ROWS = [("a fine, warm film", 1), ('he said "no"; twice', 0), ("这部电影很好看", 1), ("two\nlines", 0)]
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]


def table(delimiter=",", header=("text", "label"), before="", rows=ROWS):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *rows] if header else rows)
    return before + out.getvalue()


FORMS = {
    "plain.csv": table(),
    "semicolons.csv": table(";"),
    "hint.csv": table(";", before="sep=;\n"),
    "title.csv": table(before="Film reviews, 2024\n\n"),
    "case.CSV": table(header=(" TEXT ", "Label")),
    "blank.csv": table(rows=[(), *ROWS[:2], ("", ""), *ROWS[2:], ()]),
    "unknown-name.csv": table(header=("id", "remark", "label"), rows=[(f"r{n}", *row) for n, row in enumerate(ROWS)]),
    "plain.tsv": table("\t"),
    "headless.tsv": table("\t", header=None),
    "lines.jsonl": "\n\n".join(json.dumps(each, ensure_ascii=False) for each in OBJECTS),
    "lines.json": "\n".join(map(json.dumps, OBJECTS)),
    "array.json": json.dumps(OBJECTS, indent=2, ensure_ascii=False),
    "compact.json": json.dumps(OBJECTS),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}, indent=1),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("gb18030", "\r\n")],
)
def test_every_form_reads_like_the_clean_file(tmp_path, name, encoding, newline):
    (tmp_path / name).write_bytes(FORMS[name].replace("\n", newline).encode(encoding))
    assert read(tmp_path / name) == ROWS


def test_parquet_gzip_and_a_folder(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(OBJECTS[:2]), tmp_path / "a.parquet")
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(table(rows=ROWS[2:]).encode()))
    (tmp_path / "README.md").write_text("About this data")
    assert read(tmp_path) == ROWS


def test_unquoted_tsv_tabbed_text_and_western_accents(tmp_path):
    (tmp_path / "glue.tsv").write_text('sentence\tlabel\n"an open quote\t1\nplain\t0\n')
    assert read(tmp_path / "glue.tsv") == [('"an open quote', 1), ("plain", 0)]
    (tmp_path / "train.txt").write_bytes("café très bon\t1\nnaïve\t0\n".encode("cp1252"))
    assert read(tmp_path / "train.txt") == [("café très bon", 1), ("naïve", 0)]


@pytest.mark.parametrize(
    "row",
    [
        {"src": "hi", "tgt": "yo"},
        {"src": ["hi"], "tgt": ["yo"]},
        {"instruction": "hi", "input": "", "output": "yo"},
        {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]},
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]},
    ],
)
def test_dialogues_go_through_the_chat_template(tmp_path, row):
    (tmp_path / "one.jsonl").write_text(json.dumps(row))
    assert read(tmp_path / "one.jsonl", causal=True) == [("<user>hi<assistant>yo", None)]


def test_a_pair_keeps_its_segments():
    assert samples([{"sentence1": "ab", "sentence2": "c"}])[0].token_type_ids.tolist() == [0, 0, 1]


def test_plain_text_is_cut_into_windows_and_read_only_as_far_as_needed(tmp_path):
    text = "".join(f"line {number}\n" for number in range(40_000))
    (tmp_path / "long.txt").write_bytes(text.replace("\n", "\r\n").encode() + b"\0")
    assert (
        "".join(each for each, _ in read(tmp_path / "long.txt", causal=True, length=500, count=300)) == text[:150_000]
    )
    (tmp_path / "long.json").write_text(json.dumps(OBJECTS * 20_000)[:-1] + " broken")
    assert read(tmp_path / "long.json", count=4) == ROWS


def test_python_data():
    class Reviews(paddle.io.Dataset):
        def __init__(self, rows):
            self.rows = rows

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[index]

    for data in (iter(ROWS), OBJECTS, *(paddle.io.DataLoader(Reviews(rows), batch_size=3) for rows in (OBJECTS, ROWS))):
        assert read(data) == ROWS
    ids = np.array([[97, 98, 0], [99, 100, 101]])
    for data in (
        [{"input_ids": paddle.to_tensor(ids), "labels": [1, 0]}],
        [(ids, np.zeros_like(ids), np.array([1, 0]))],
    ):
        assert read(data) == [("ab", 1), ("cde", 0)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("two.csv", "title,summary,label\na b,c d,1\n", "several columns could hold the text: title, summary"),
        ("numbers.jsonl", '{"a": 1}\n', "line 1: no column holds text: a"),
        ("broken.jsonl", '{"text": "a"}\n{"text": oops}\n{"text": "b"}\n', "line 2: invalid JSON"),
        ("cut.jsonl", '{"text": "a"}\n{"text": "b', "line 2: invalid JSON"),
        ("open.json", '[{"text": "a"},\n', "line 1: invalid JSON"),
        ("deep.jsonl", '{"text": ' + "[" * 100_000, "line 1: invalid JSON.*recursion depth"),
        ("deepest.jsonl", '{"text": "a"}\n' + "[" * 100_000, "line 2: invalid JSON.*recursion depth"),
        ("pretty.json", '[\n{"text": "a"},\n{"text": oops}\n]', "line 3: invalid JSON"),
        ("long.json", '[{"text": "' + "a" * 18_000_000 + '"}]', "over 16,000,000 characters"),
        ("wrapped.json", '{"data":\n["' + "a" * 9_000_000 + '",\n"' + "a" * 9_000_000 + '"]}', "as a bare array"),
        ("quote.csv", 'text,label\n"fine" film,1\nslow,0\n', "line 2: .* Check its quotes"),
        ("ragged.csv", "fine,1\nslow, dull,0\nwarm,1\n", "line 2: 3 fields under 2 columns"),
        ("wide.csv", "a," * 10_001, "over 10,000 columns"),
        ("digits.json", "[" + "9" * 5000 + "]", "line 1: invalid JSON.*5000 digits"),
        ("twice.csv", "text,Text\na,b\n", "two columns named 'text'"),
        ("remarks.csv", "remark,remark,label\na b,c d,1\n", "two columns named 'remark'"),
        ("commas.csv", "text,label\nfine,1\nslow, dull,0\n", "line 3: 3 fields under 2 columns"),
        ("chat.jsonl", '{"messages": [{"content": "a"}]}', "needs a `role`"),
        ("parts.jsonl", '{"messages": [{"role": "user", "text": "a"}]}', "a text `content`"),
        ("long.txt", "a" * 16_000_001, "over 16,000,000 characters"),
        ("nul.csv", "text,label\nfine\0,1\nslow and dull,0\n", "line 2: this is not text in utf-8"),
        ("sheet.xlsx", "PK", "Save its text as CSV"),
        ("fake.parquet", "text", "no readable Parquet file"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_an_unclear_file_gets_a_message(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(QuantizationError, match=message):
        read(tmp_path / name)


def test_a_chosen_column_settles_it(tmp_path):
    (tmp_path / "two.csv").write_text("title,summary,stars\na b,c d,1\n")
    assert read(tmp_path / "two.csv", texts=("Summary",), label="stars") == [("c d", 1)]


def test_the_columns_of_a_batch_must_be_equally_long():
    with pytest.raises(QuantizationError, match="item 1: each column of a batch needs one value for each row"):
        read([{"text": ["a", "b", "c"], "label": [1, 0]}])


def test_a_key_depends_on_the_tokens_alone():
    first, again, other = samples([("ab", 1), ("ab", 0), ("ac", 1)])
    assert {first.key, again.key, other.key} == {first.key, other.key}
    assert first.key != other.key


def test_the_fingerprint_is_the_one_that_stored_results_hold():
    long = TokenSample(np.array([1, 2, 3]), np.array([0, 0, 1]))
    short = TokenSample(np.array([9]), np.array([0]))
    expected = {"samples": 2, "tokens": 4, "fingerprint": "57f615143f18716450308b678df93c7a"}
    assert summarize_samples([long, short]) == summarize_samples([short, long]) == expected
