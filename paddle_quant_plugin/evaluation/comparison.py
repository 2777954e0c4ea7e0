"""The table that compares the two models, with a line on what each figure means."""

from collections.abc import Iterator
from typing import NamedTuple

from . import tasks
from .chinese import translate
from .report import Fidelity, Report, Size, Speed
from .text import NOTHING, Text, counted, set_off


class Metric(NamedTuple):
    title: Text
    meaning: Text


class TableRow(NamedTuple):
    metric: Metric
    exact: str = ""
    rounded: str = ""
    change: Text = NOTHING


_WEIGHTS = Metric(Text("Weights", "权重体积"), Text("The size of the weights' files.", "权重文件的大小。"))
_PERPLEXITY = Metric(
    Text("Perplexity", "困惑度"),
    Text(
        "How unsure the model is of the text's next token. Lower is better.",
        "模型对下一个 token 的不确定程度，越低越好。",
    ),
)
_F1 = Metric(
    Text.same("F1"),
    Text("How well it finds what your labels mark, and nothing else.", "按你的标注，综合衡量是否找全、找准。"),
)
_F1_AGAINST_FLOAT = Metric(
    Text("F1 against float", "相对浮点的 F1"),
    Text("How well it finds what float finds, and nothing else.", "以浮点模型的结果为准，综合衡量是否找全、找准。"),
)
_COSINE = Metric(
    Text("Cosine", "余弦相似度"),
    Text(
        "How closely its vectors point where float's do. 1 is the same.", "向量方向与浮点模型的接近程度，1 表示相同。"
    ),
)
_TOP5_OVERLAP = Metric(
    Text("Top-5 overlap", "前 5 近邻重合率"),
    Text(
        "The share of each text's five nearest texts that stay the same.", "与每条文本最相近的 5 条中，保持不变的比例。"
    ),
)
_RANK_CORRELATION = Metric(
    Text("Rank correlation", "排序相关系数"),
    Text("How closely it orders passages as float does. 1 is the same.", "排序与浮点模型的一致程度，1 表示相同。"),
)
_KL = Metric(
    Text("KL from float", "KL 散度"),
    Text("How far its probabilities are from float's. 0 is the same.", "输出概率与浮点模型的差距，0 表示相同。"),
)
_EQUAL_OUTPUTS = Metric(
    Text("Equal outputs", "输出相同率"),
    Text("The share of its texts that equal float's.", "生成的文本与浮点模型完全相同的比例。"),
)
_EDIT_DISTANCE = Metric(
    Text("Edit distance", "编辑距离"),
    Text("The share of its characters that differ from float's.", "与浮点模型不同的字符所占的比例。"),
)
_OUTPUT_ERROR = Metric(
    Text("Output error", "输出误差"),
    Text("How far its outputs are from float's, as a share of their size.", "输出数值相对浮点模型的误差。"),
)

# What is compared, be it with float's answers or with the labels.
_ANSWERS = Text("The share of its answers that match", "结果一致的比例")
_TOKENS = Text("The share of its likeliest next tokens that match", "最可能的下一个 token 一致的比例")
_MATCHES = {
    tasks.LANGUAGE_MODEL.name: _TOKENS,
    tasks.TEXT_TO_TEXT.name: _TOKENS,
    tasks.DOCUMENT_READING.name: _TOKENS,
    tasks.TEXT_MATCH.name: Text("The share of its lines of text that match", "整行文字一致的比例"),
    tasks.LINES.name: Text("The share of its lines of text that match", "整行文字一致的比例"),
    tasks.BOXES.name: Text("The share of its boxes that match", "检测框一致的比例"),
    tasks.TABLE_STRUCTURE.name: Text("The share of its table tags that match", "表格结构标记一致的比例"),
    tasks.FORMULA.name: Text("The share of its characters that match", "字符一致的比例"),
    tasks.MASKS.name: Text("The share of its foreground pixels that match", "前景像素一致的比例"),
    tasks.EMBEDDING.name: Text("The mean cosine of its vectors with", "向量的平均余弦相似度"),
}


def size_text(count: float) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:,.1f} kB"


def comparison(report: Report) -> Iterator[TableRow]:
    yield _size_row(report.size)
    if report.speed:
        yield from _speed_rows(report.speed)
    if report.fidelity:
        yield from fidelity_rows(report.fidelity)


def _size_row(size: Size) -> TableRow:
    if size.float_bytes is None:
        return TableRow(_WEIGHTS, rounded=size_text(size.bytes))
    change = Text(f"{size.ratio:.2f} of the size", f"原来的 {size.ratio:.0%}")
    return TableRow(_WEIGHTS, size_text(size.float_bytes), size_text(size.bytes), change)


def _speed_rows(speed: Speed) -> Iterator[TableRow]:
    baseline = speed.baseline or "float"
    if speed.tokens_per_second:
        tokens = speed.prompt_tokens
        writing = Text(f"Writing after a prompt of {tokens} tokens", f"在 {tokens} 个 token 的提示之后生成")
        metric = Metric(Text("Decode tokens/s", "生成（token/秒）"), _timed(writing, speed))
        yield _speed_row(metric, speed.float_tokens_per_second, speed.tokens_per_second, baseline)

        reading = Text(f"Reading a prompt of {tokens} tokens", f"读入 {tokens} 个 token 的提示")
        metric = Metric(Text("Prompt tokens/s", "读入（token/秒）"), _timed(reading, speed))
        yield _speed_row(metric, speed.float_prompt_tokens_per_second, speed.prompt_tokens_per_second, baseline)
        return
    metric = Metric(Text("Samples/s", "样本数/秒"), _timed(_samples(speed), speed))
    yield _speed_row(metric, speed.float_samples_per_second, speed.samples_per_second, baseline)
    for engine, rate in list(speed.baselines.items())[1:]:
        yield _speed_row(Metric(NOTHING, NOTHING), rate, speed.samples_per_second, engine)


def _speed_row(metric: Metric, exact: float | None, rounded: float | None, baseline: str) -> TableRow:
    assert exact and rounded
    name = translate(baseline)
    ratio = rounded / exact
    change = Text(f"{ratio:.1f} times {name.english}", f"{set_off(name.chinese).lstrip()}的 {ratio:.1f} 倍")
    return TableRow(metric, _rate_text(exact), _rate_text(rounded), change)


def _rate_text(rate: float) -> str:
    return f"{rate:,.1f}" if rate >= 10 else f"{rate:.2f}"


def _samples(speed: Speed) -> Text:
    if speed.sample_tokens:
        return Text(f"Texts of {speed.sample_tokens} tokens on average", f"文本平均 {speed.sample_tokens} 个 token")
    if speed.sample_shape:
        shape = " x ".join(map(str, speed.sample_shape))
        return Text(f"Inputs of a size such as {shape}", f"输入尺寸如 {shape}")
    return Text("Your samples", "你的样本")


def _timed(work: Text, speed: Speed) -> Text:
    return Text(
        f"{work.english}, at batch size {speed.batch_size}, on {counted(speed.threads, 'thread')} of this CPU.",
        f"{work.chinese}，批大小 {speed.batch_size}，本机 CPU {speed.threads} 线程。",
    )


def _points(change: float) -> Text:
    return Text(f"{change:+.2f} points", f"{change:+.2f} 个百分点")


def fidelity_rows(fidelity: Fidelity) -> Iterator[TableRow]:
    match = _MATCHES.get(fidelity.task, _ANSWERS)
    if fidelity.perplexity is not None:
        change = Text.same(f"{fidelity.drop:+.2f}%")
        yield TableRow(_PERPLEXITY, f"{fidelity.float_perplexity:,.2f}", f"{fidelity.perplexity:,.2f}", change)
    if fidelity.accuracy is not None and fidelity.float_accuracy is not None:
        meaning = Text(f"{match.english} your labels.", f"与你的标注相比，{match.chinese}。")
        metric = Metric(Text("Accuracy", "准确率"), meaning)
        change = _points(100 * (fidelity.accuracy - fidelity.float_accuracy))
        yield TableRow(metric, f"{fidelity.float_accuracy:.2%}", f"{fidelity.accuracy:.2%}", change)
    if fidelity.f1 is not None and fidelity.float_f1 is not None:
        change = _points(100 * (fidelity.f1 - fidelity.float_f1))
        yield TableRow(_F1, f"{fidelity.float_f1:.2%}", f"{fidelity.f1:.2%}", change)

    meaning = Text(f"{match.english} float's.", f"与浮点模型相比，{match.chinese}。")
    against_float = {
        _F1_AGAINST_FLOAT: (fidelity.f1_agreement, ".2%"),
        _COSINE: (fidelity.cosine, ".4f"),
        _TOP5_OVERLAP: (fidelity.top5_overlap, ".2%"),
        _RANK_CORRELATION: (fidelity.rank_correlation, ".4f"),
        _KL: (fidelity.kl, ".4f"),
        Metric(Text("Agreement", "一致率"), meaning): (fidelity.agreement, ".2%"),
        _EQUAL_OUTPUTS: (fidelity.equal_outputs, ".2%"),
        _EDIT_DISTANCE: (fidelity.edit_distance, ".2%"),
        _OUTPUT_ERROR: (fidelity.relative_error, ".2%"),
    }
    for metric, (figure, style) in against_float.items():
        if figure is not None:
            yield TableRow(metric, rounded=format(figure, style))
