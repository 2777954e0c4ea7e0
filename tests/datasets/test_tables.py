import pytest
from reading import read, write

from paddle_quant_plugin import QuantizationError
from paddle_quant_plugin.datasets.files import TextFile
from paddle_quant_plugin.datasets.records import Columns
from paddle_quant_plugin.datasets.tables import read_table


def joined(rows, delimiter="\t"):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize(("name", "delimiter"), [("train.txt", "\t"), ("train.tsv", "\t"), ("train.csv", ",")])
@pytest.mark.parametrize("word", ["query", "text", "内容"])
@pytest.mark.parametrize("places", [range(0, 30, 3), range(2, 30, 3), [7]], ids=["first", "later", "once"])
def test_a_class_may_have_a_columns_name(tmp_path, name, delimiter, word, places):
    rows = [(f"a longer sentence with number {n}", word if n in places else "order") for n in range(30)]
    assert read(write(tmp_path / name, joined(rows, delimiter))) == rows


@pytest.mark.parametrize("place", [0, 1, 5])
def test_a_text_may_be_a_columns_name(tmp_path, place):
    rows = [(f"film number {n}", n % 2) for n in range(9)]
    rows[place] = ("content", 1)
    assert read(write(tmp_path / "train.tsv", joined(rows))) == rows


def test_prose_may_have_a_columns_name_between_its_commas(tmp_path):
    rows = [("slow", 0), ("a balance of style, text, and subtext", 1), ("warm, fine", 1)]
    assert read(write(tmp_path / "train.tsv", joined(rows))) == rows


@pytest.mark.parametrize("missing", ["n/a", "NaN", "#DIV/0!"])
def test_a_first_row_without_a_label_is_no_header(tmp_path, missing):
    rows = [("a fine film", missing), ("slow and dull", 0), ("worth the ticket", 1)]
    assert read(write(tmp_path / "train.tsv", joined(rows))) == rows


def test_stray_quotes_do_not_merge_rows(tmp_path):
    rows = [('"an open quote', 1), ("plain", 0), ('a disk of 5"', 1)]
    assert read(write(tmp_path / "early.tsv", joined(rows))) == rows
    late = [("plain", 0)] * 600 + rows
    assert read(write(tmp_path / "late.tsv", joined(late))) == late
    with pytest.raises(QuantizationError, match="line 1: a quoted field spans lines, but other quotes do not pair up"):
        read(write(tmp_path / "both.tsv", joined([('"two\nlines"', 0), *late])))


def test_a_stray_quote_past_the_checked_rows_is_refused(tmp_path):
    rows = [("plain", 0)] * 20_000 + [('"an open quote', 1), ('a disk of 5"', 1)]
    file = TextFile(write(tmp_path / "train.tsv", joined(rows)))
    with pytest.raises(QuantizationError, match="line 20002: a quote that ends here has run over several rows"):
        list(read_table(file, Columns()))


def test_a_quoted_field_may_span_lines(tmp_path):
    middle = write(tmp_path / "middle.tsv", 'id\ttext\tlabel\n1\t"two\nlines"\t0\n')
    assert read(middle) == [("two\nlines", 0)]
    code = write(tmp_path / "code.tsv", 'label\ttext\n1\t"def f():\n\treturn"\n')
    assert read(code) == [("def f():\n\treturn", 1)]


@pytest.mark.parametrize("header", ["text\n", "# Reviews\n# Exported in May\ntext\n", ""])
def test_the_commas_of_a_lone_column_belong_to_its_text(tmp_path, header):
    texts = ["warm, fine", "slow; dull", "plain", "one, two, three"]
    path = write(tmp_path / "data.csv", header + "\n".join(texts))
    assert read(path) == [(text, None) for text in texts]


def test_a_header_may_have_long_names(tmp_path):
    path = write(tmp_path / "survey.csv", "text,How would you rate the film overall\nfine,good\nslow,bad\n")
    assert read(path) == [("fine", None), ("slow", None)]


def test_tabbed_text_with_a_label_left_out(tmp_path):
    rows = [(f"film number {n}", n % 2) for n in range(9)] + [("not yet rated", "")]
    assert read(write(tmp_path / "train.txt", joined(rows))) == rows


def test_columns_without_a_header_are_chosen_by_number(tmp_path):
    path = write(tmp_path / "pairs.tsv", joined([("a title", "a body", 1), ("another", "one more", 0)]))
    assert read(path, texts=("2",), label="3") == [("a body", 1), ("one more", 0)]


@pytest.mark.parametrize(
    ("start", "warning"),
    [
        ("text,label\n", None),
        ("Film reviews\n\ntext,label\n", "skipped 1 row(s) above the header ['text', 'label']."),
        ("remark,stars\n", "took the first row, ['remark', 'stars'], for a header."),
    ],
)
def test_rows_that_could_be_data_are_not_dropped_in_silence(tmp_path, caplog, start, warning):
    path = write(tmp_path / "data.csv", start + "fine,1\nslow,0\n")
    assert [text for text, _ in read(path)] == ["fine", "slow"]
    assert caplog.messages == ([f"{path}: {warning}"] if warning else [])
