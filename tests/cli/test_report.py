import json
from html.parser import HTMLParser

import tiny

MARKUP = '<script>alert("x")</script><img src=x>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_keeps_text_as_text(cli, tmp_path):
    source = tiny.save(tiny.build("llama"), tmp_path / '<b onclick="x">')
    (tmp_path / "dev.jsonl").write_text(json.dumps({"text": MARKUP}))
    options = "--scheme", "w4a16", "--algorithm", "rtn", "--eval", tmp_path / "dev.jsonl"
    report = cli("quantize", source, *options, "--work-dir", tmp_path / "out", "--json").json
    page, (example,) = Page(tmp_path / "out-samples.html"), report["fidelity"]["examples"]
    assert not any(tag in ("script", "img", "b", "link") or {"src", "href", "onclick"} & set(x) for tag, x in page.tags)
    assert example["input"] == MARKUP[:24] and example["float"] and MARKUP[:24] in page.text
    assert (
        f"{report['fidelity']['kl']:.4f}" in page.text
        and f"paddle-quant quantize '{source}' --scheme w4a16" in page.text
    )
    bars = [x for tag, x in page.tags if tag == "div" and "title" in x]
    assert [x["class"] for x in bars] == ["int8"] + ["int4"] * 14 and "height: 100.0%" in {x["style"] for x in bars}


def test_eval_compares_several_results(cli, tmp_path):
    source, folders = tiny.save(tiny.build("ernie"), tmp_path / "source"), [tmp_path / "w8a8", tmp_path / "w4a16"]
    for folder in folders:
        cli("quantize", source, "--scheme", folder.name, "--algorithm", "rtn", "--work-dir", folder, "--no-verify")
    header, *rows = cli("eval", *folders, "--eval-samples", 8).out.splitlines()
    reports = cli("eval", *folders, "--eval-samples", 8, "--json").json
    assert [row[header.index("KL from") :].split()[0] for row in rows] == [
        f"{x['fidelity']['kl']:.4f}" for x in reports
    ]
    assert reports[0]["fidelity"]["kl"] < reports[1]["fidelity"]["kl"]
