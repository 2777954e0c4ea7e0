import json
import tracemalloc

import pytest
from reading import read, samples, text_of, write

from paddle_quant_plugin import QuantizationError
from paddle_quant_plugin.datasets import json_files
from paddle_quant_plugin.datasets.files import TextFile
from paddle_quant_plugin.datasets.records import Columns

LAYOUTS = {
    "lines": lambda records: "\n".join(map(json.dumps, records)),
    "array": json.dumps,
    "indented array": lambda records: json.dumps(records, indent=2),
    "wrapped array": lambda records: json.dumps({"name": "films", "reviews": records}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_that_python_writes_is_read(tmp_path, layout):
    records = [
        {"text": "fine", "label": 1, "hash": 2**70, "score": float("-inf")},
        {"text": float("nan"), "label": 0},
        {"text": 'the code says {"x": NaN}, [1, ]', "label": float("nan")},
        {"text": "\ude00 half \ud83d好, whole 😀, spelt \\ude00", "label": 0.5},
    ]
    path = write(tmp_path / "data.json", LAYOUTS[layout](records))
    assert read(path) == [
        ("fine", 1),
        ('the code says {"x": NaN}, [1, ]', None),
        ("? half ?好, whole 😀, spelt \\ude00", 0.5),
    ]


def test_a_long_array_on_one_line(tmp_path):
    records = [{"text": str(n), **{f"key{k}": float("nan") for k in range(200)}} for n in range(900)]
    assert read(write(tmp_path / "data.json", json.dumps(records))) == [(str(n), None) for n in range(900)]


@pytest.mark.parametrize("layout", ["lines", "array", "indented array"])
def test_memory_does_not_follow_the_size_of_the_file(tmp_path, layout):
    path = write(tmp_path / "data.json", LAYOUTS[layout]([{"text": "word " * 400}] * 20_000))
    tracemalloc.start()
    try:
        count = len(samples(path, length=8))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 1000
    assert peak < path.stat().st_size / 2


@pytest.mark.parametrize(
    ("whole", "texts"),
    [
        ({"content": "Fine.", "tags": ["warm and funny"]}, ["Fine."]),
        ({"Sentence": "Fine.", "entities": [{"text": "Paris"}]}, ["Fine."]),
        ({"version": 1, "reviews": ["fine", "slow"]}, ["fine", "slow"]),
        ({"name": "films", "data": ["fine", "slow"]}, ["fine", "slow"]),
        ({"prompt": "Rate these films.", "data": [{"text": "fine"}]}, ["fine"]),
    ],
)
def test_one_record_is_told_from_a_wrapper(tmp_path, whole, texts):
    path = write(tmp_path / "data.json", json.dumps(whole))
    assert [text for text, _ in read(path)] == texts


def test_uie_data_is_json_lines_in_a_txt_file(tmp_path):
    records = [
        {"content": "周五去上海", "result_list": [{"text": "上海", "start": 3, "end": 5}], "prompt": "地点"},
        {"content": "今天下雨", "result_list": [], "prompt": "人物"},
    ]
    path = write(tmp_path / "train.txt", "\n".join(json.dumps(each, ensure_ascii=False) for each in records))
    first, second = samples(path)
    assert [text_of(first), text_of(second)] == ["地点周五去上海", "人物今天下雨"]
    assert first.token_type_ids.tolist() == [0, 0, 1, 1, 1, 1, 1]
    assert read(path, causal=True, texts=("content",)) == [("周五去上海", None), ("今天下雨", None)]


def test_prose_that_opens_with_an_object_stays_prose(tmp_path):
    text = '{"text": "a"}\nis one record.\nA file has many.'
    assert read(write(tmp_path / "notes.txt", text), causal=True) == [(text, None)]


@pytest.mark.parametrize("name", ["data.json", "train.txt"])
@pytest.mark.parametrize(
    ("content", "line"),
    [
        ('{"text": "a"}\n{"text": "b"}{"text": "c"}\n', 2),
        ('{"text": "a"},\n{"text": "b"},\n', 1),
        ('{\n  "text": "a"\n}\n{\n  "text": "b"\n}\n', 4),
        ('[\n{"text": "a"},\n{"text": "b"},]\n', 3),
        ('// reviews\n{"text": "a"}\n{"text": "b"}\n', 1),
        ("{'text': 'a'}\n{'text': 'b'}\n", 1),
    ],
    ids=["two on a line", "commas after lines", "indented objects", "trailing comma", "comment", "Python's repr"],
)
def test_invalid_json_is_refused_at_its_line(tmp_path, name, content, line):
    with pytest.raises(QuantizationError, match=rf"{name}, line {line}: invalid JSON \("):
        read(write(tmp_path / name, content), causal=True)


def test_an_object_that_may_be_a_record_or_a_wrapper_is_refused(tmp_path):
    path = write(tmp_path / "data.json", json.dumps({"remark": "A fine, warm film.", "tags": ["a"]}))
    with pytest.raises(QuantizationError, match="either remark or tags could hold the text"):
        read(path)
    assert read(path, texts=("remark",)) == [("A fine, warm film.", None)]


@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize("block", [1, 7, 100])
def test_an_array_gives_the_same_values_wherever_its_blocks_end(tmp_path, monkeypatch, indent, block):
    monkeypatch.setattr(json_files, "_BLOCK_CHARACTERS", block)
    values = [12345, -1.5e10, 'a, "b"], [', {"x": [1, {"y": None}]}, [], True] * 9
    file = TextFile(write(tmp_path / "data.json", "\n [\n" + json.dumps(values, indent=indent)[1:]))
    read_chunks = file.read_chunks
    monkeypatch.setattr(file, "read_chunks", lambda size=3: read_chunks(size))
    assert [row.value for row in json_files.read_json_rows(file, Columns())] == values


def test_an_error_deep_in_a_large_array_is_reported_at_its_line(tmp_path):
    lines = [json.dumps({"text": "word " * 1000})] * 900
    lines[800] = '{"text": oops}'
    path = write(tmp_path / "data.json", "[\n" + ",\n".join(lines) + "\n]")
    assert len(samples(path, count=800)) == 800
    with pytest.raises(QuantizationError, match=r"line 802: invalid JSON \(Expecting value\)\."):
        read(path)


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_in_a_text_file_gives_its_records(tmp_path, indent):
    rows = [{"content": "张三去了北京。", "result_list": [], "prompt": prompt} for prompt in ("人物", "地点")]
    path = write(tmp_path / "train.txt", json.dumps(rows, ensure_ascii=False, indent=indent))
    assert [text for text, _ in read(path)] == ["人物张三去了北京。", "地点张三去了北京。"]


def test_a_folder_follows_links_and_names_what_it_does_not_read(tmp_path, caplog):
    for folder in ("data", "elsewhere"):
        (tmp_path / folder).mkdir()
        write(tmp_path / folder / "rows.jsonl", json.dumps({"text": f"A row of {folder}."}))
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    (tmp_path / "data/more.xlsx").touch()
    assert sorted(text for text, _ in read(tmp_path / "data")) == ["A row of data.", "A row of elsewhere."]
    assert "not read as data: more.xlsx." in caplog.text
