"""Writes records as Markdown, between the markers of docs/benchmarks.md and of both READMEs."""

import re
from collections.abc import Iterable

from .processes import ROOT
from .records import Record, load_published
from .registry import BENCHMARKS, Headline
from .run import FLOAT, Rows

PAGES = [ROOT / "docs/benchmarks.md", ROOT / "README.md", ROOT / "README.zh.md"]
_BLOCK = re.compile(r"(<!-- benchmark: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
# Each figure that a table shows has a title and a format. The columns come in this order.
_COLUMNS = {
    "mb": ("MB", "{:,.1f}"),
    "seconds": ("Seconds", "{:,.3f}"),
    "rate": ("Decoding, tokens/s", "{:,.1f}"),
    "speedup": ("Speed", "{:.2f}"),
    "lead": ("Our lead", "{:.2f}"),
    "lead_range": ("Its range", "{0[0]:.2f} to {0[1]:.2f}"),
    "prompt_rate": ("Prompt, tokens/s", "{:,.0f}"),
    "prompt_lead": ("Our lead on prompts", "{:.2f}"),
    "perplexity": ("Perplexity", "{:.2f}"),
    "accuracy": ("Accuracy", "{:.1%}"),
    "agreement": ("Answers as float", "{:.1%}"),
    "cosine": ("Cosine with float", "{:.4f}"),
    "kl": ("KL", "{:.4f}"),
    "kl_gap": ("Its distance from our own", "{:.4f}"),
    "error": ("Error", "{:.2g}"),
    "error_share": ("Of the peer's", "{:.2f}"),
    "kl_ratio": ("KL over quantize's", "{:.2f}"),
    "won_back": ("Share of the loss won back", "{:.0%}"),
    "character_error": ("Character error", "{:.2%}"),
    "added_error": ("Added error", "{:+.2%}"),
    "gmacs": ("Billion multiply-adds a second", "{:,.0f}"),
    "limit_share": ("Share of the limit", "{:.0%}"),
    "changed": ("Decisions changed", "{:.3%}"),
    "results": ("Results", "{}"),
    "grades": ("Negligible, noticeable, serious", "{0[0]}, {0[1]}, {0[2]}"),
    "same_grade": ("Same grade without labels", "{:.0%}"),
    "missed_serious": ("Serious, but called negligible", "{}"),
    "loss": ("Loss", "{:.3g}"),
    "size_ratio": ("Size over the best by hand", "{:.2f}"),
    "time_ratio": ("Time over a plain run's", "{:.1f}"),
    "mb_range": ("MB, least to most", "{0[0]:.1f} to {0[1]:.1f}"),
    "size_spread": ("Their difference", "{:.1%}"),
    "peak_mb": ("Peak MB", "{:,.0f}"),
    "peak_share": ("Of float's peak", "{:.2f}"),
    "start_seconds": ("Seconds to start", "{:.1f}"),
    "quantizing_seconds": ("Seconds to quantize", "{:,.0f}"),
}
_WORDING = {
    "english": {
        "header": "Model|Scheme|Size|Speed|Loss",
        "speed": "{lead:.2f} times {peer}, on {cpu}",
        "perplexity": "Perplexity {exact} → {ours}. {peer} gives {theirs}.",
        "accuracy": "Accuracy {exact} → {ours}. {peer} gives {theirs}.",
        "character_error": "Character error {exact} → {ours}. {peer} gives {theirs}.",
        "cosine": "The cosine with float is {ours}. {peer} gives {theirs}.",
        "machine": "Measured with {threads} threads.",
        "missing": "Not measured yet.",
    },
    "chinese": {
        "header": "模型|方案|体积|速度|损失",
        "speed": "{peer} 的 {lead:.2f} 倍，{cpu}",
        "perplexity": "困惑度 {exact} → {ours}；{peer} 为 {theirs}",
        "accuracy": "准确率 {exact} → {ours}；{peer} 为 {theirs}",
        "character_error": "字符错误率 {exact} → {ours}；{peer} 为 {theirs}",
        "cosine": "与浮点的余弦相似度为 {ours}；{peer} 为 {theirs}",
        "machine": "测量使用 {threads} 个线程。",
        "missing": "尚未测量。",
    },
}


def _format(figure: str, value: object) -> str:
    return "" if value is None else _COLUMNS[figure][1].format(value)


def _markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines)


def missed_targets(name: str, rows: Rows) -> list[str]:
    sentences = []
    for target in BENCHMARKS[name].targets:
        for title, value in target.misses(rows).items():
            place = f'"{_COLUMNS[target.figure][0]}" in the row "{title}"'
            limit = _format(target.figure, target.limit)
            sentences.append(
                f"Missed: {place} is {_format(target.figure, value)}, and should be {target.relation} {limit}."
            )
    return sentences


def render_record(record: Record) -> str:
    rows = record["rows"]
    figures = [figure for figure in _COLUMNS if any(figure in row for row in rows.values())]
    header = ["", *(_COLUMNS[figure][0] for figure in figures)]
    cells = [[title, *(_format(figure, row.get(figure)) for figure in figures)] for title, row in rows.items()]
    origin = f"*{record['cpu']['name']}, {record['date']}, commit {record['commit']}.*"
    notes = "\n".join([origin, *missed_targets(record["benchmark"], rows)])
    return f"{_markdown(header, cells)}\n\n{notes}"


def _headline_cells(headline: Headline, record: Record, language: str) -> list[str]:
    rows = record["rows"]
    wording = _WORDING[language]
    lead, fastest = min((row["lead"], title) for title, row in rows.items() if "lead" in row)
    titles = {"exact": FLOAT, "ours": headline.scheme, "theirs": headline.peer}
    losses = {role: _format(headline.loss, rows[title][headline.loss]) for role, title in titles.items()}
    return [
        getattr(headline, language),
        f"`{headline.scheme}`",
        f"{rows[FLOAT]['mb']:.0f} → {rows[headline.scheme]['mb']:.3g} MB",
        wording["speed"].format(lead=lead, peer=fastest, cpu=record["cpu"]["name"]),
        wording[headline.loss].format(peer=headline.peer, **losses),
    ]


def render_headlines(records: dict[str, Record], language: str) -> str:
    wording = _WORDING[language]
    shown = {name: records[name] for name, benchmark in BENCHMARKS.items() if benchmark.headline and name in records}
    if not shown:
        return wording["missing"]
    rows = [_headline_cells(BENCHMARKS[name].headline, record, language) for name, record in shown.items()]
    threads = max(record["threads"] for record in shown.values())
    machine = wording["machine"].format(threads=threads)
    return f"{_markdown(wording['header'].split('|'), rows)}\n\n{machine}"


def fill(page: str, records: dict[str, Record]) -> str:
    """Returns the page with every marked block rewritten. A marker names a benchmark, or the language of a README."""

    def rewrite(block: re.Match[str]) -> str:
        start, name, end = block.groups()
        if name in _WORDING:
            content = render_headlines(records, name)
        elif name in records:
            content = render_record(records[name])
        else:
            content = _WORDING["english"]["missing"]
        return f"{start}\n{content}\n\n{end}"

    return _BLOCK.sub(rewrite, page)


def update_pages() -> None:
    records = load_published()
    for page in PAGES:
        page.write_text(fill(page.read_text("utf-8"), records), "utf-8")
