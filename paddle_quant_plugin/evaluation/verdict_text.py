"""The lines that a report opens with."""

from collections.abc import Iterator

from . import tasks
from .chinese import translate
from .report import Aim, Doubt, Fidelity, Gauge, Loss, Report, Size, Speed, Verdict
from .speed import NO_FASTER, SLOWER
from .text import Text, counted, sentences, set_off
from .verdict import ENOUGH_TOKENS

_LOSSES: dict[Loss, Text] = {
    "negligible": Text("The loss is negligible.", "精度损失可以忽略。"),
    "noticeable": Text("The loss is noticeable.", "精度损失比较明显。"),
    "serious": Text("The loss is serious.", "精度损失严重。"),
    "unknown": Text("The loss is unknown.", "精度损失未知。"),
}
_SEEMS_NEGLIGIBLE = Text("The loss seems negligible, but the check is weak.", "精度损失似乎可以忽略，但检验不够充分。")
_ON_MORE_DATA = Text("For a better check, on more data:", "要得到更可靠的结论，请用更多数据检验：")
_TRAINING_HARMS = Text(
    "Training can do harm, above all with too high an --lr. The command below shows the loss without it.",
    "训练也可能让模型变差，--lr 过大时尤其如此。下面的命令可以测出不训练时的损失。",
)
_ANSWERS = Text("answers", "结果")
_COMPARED = {
    tasks.TEXT_MATCH.name: Text("lines of text", "文本行"),
    tasks.LINES.name: Text("lines of text", "文本行"),
    tasks.BOXES.name: Text("boxes", "检测框"),
    tasks.TABLE_STRUCTURE.name: Text("table tags", "表格结构标记"),
    tasks.FORMULA.name: Text("characters", "字符"),
    tasks.MASKS.name: Text("foreground pixels", "前景像素"),
}
_AIMS: dict[Aim, Text] = {
    "check": Text("For a better check, on your own data:", "要得到更可靠的结论，请用你自己的数据检验："),
    "fidelity": Text("To lose less, try:", "要减少损失，请尝试："),
    "speed": Text("For more speed, try:", "要提高速度，请尝试："),
}
_DOUBTS: dict[Doubt, Text] = {
    "noise": Text(
        "It was checked only on random input. That shows that it runs, and nothing about its answers.",
        "检验只用了随机输入，只能说明模型可以运行，不能说明结果是否正确。",
    ),
    "built-in data": Text(
        "It was checked on built-in data, which says little about your own.",
        "检验用的是内置数据，难以代表你自己的数据。",
    ),
    "no prompts": Text(
        "It was checked on texts without a prompt, and UIE always gets one. Convert your data as for fine-tuning, "
        "to rows with a prompt and a content.",
        "检验用的文本没有 prompt，而 UIE 总是带 prompt 运行。请像微调时那样，转换成含 prompt 和 content 的格式。",
    ),
    "long texts": Text(
        "Many of your labels lie past the point where their texts were cut, and were not checked. Split long texts.",
        "许多标注位于文本被截断之后的部分，没有参与检验。请先切分长文本。",
    ),
}


def headline(report: Report, verdict: Verdict) -> Text:
    smaller = _smaller(report.size)
    if report.speed is None:
        gain = Text(f"{smaller.english}. Its speed was not measured.", f"{smaller.chinese}，未测速度。")
    else:
        faster = _faster(report.speed)
        gain = Text(f"{smaller.english}, and {faster.english}.", f"{smaller.chinese}，{faster.chinese}。")
    return sentences(gain, _SEEMS_NEGLIGIBLE if verdict.only_seems_negligible else _LOSSES[verdict.loss])


def _smaller(size: Size) -> Text:
    percent = int(100 * (1 - (size.ratio or 1)) + 0.5)
    if percent <= 0:
        return Text("No smaller", "体积没有减小")
    return Text(f"{percent}% smaller", f"体积减小 {percent}%")


def _faster(speed: Speed) -> Text:
    baseline = translate(speed.baseline or "float")
    if speed.speedup < SLOWER:
        return Text(
            f"slower than {baseline.english}, at {speed.speedup:.2f} of its speed",
            f"速度反而只有{set_off(baseline.chinese)}的 {speed.speedup:.2f} 倍",
        )
    if speed.speedup < NO_FASTER:
        return Text(f"no faster than {baseline.english}", f"速度与{set_off(baseline.chinese)}相当")
    return Text(
        f"{speed.speedup:.1f} times as fast as {baseline.english}",
        f"速度是{set_off(baseline.chinese)}的 {speed.speedup:.1f} 倍",
    )


def grounds(report: Report, verdict: Verdict) -> Iterator[Text]:
    """What decided the grade, and how little it proves."""
    fidelity = (report.stages[verdict.stage] if verdict.stage else report).fidelity
    if fidelity is None:
        yield Text("It was not compared with the float model.", "没有与浮点模型对比。")
        return
    if verdict.stage:
        yield Text(f"The grade is that of its worst stage, {verdict.stage}.", f"评级取自最差的模块 {verdict.stage}。")
    if verdict.gauge:
        yield sentences(_reading(verdict.gauge, fidelity), _limits(verdict.gauge))
    yield from (text for doubt, text in _DOUBTS.items() if doubt in verdict.doubts)
    if "little data" in verdict.doubts and verdict.enough_samples:
        yield _little_data(fidelity, verdict.enough_samples)
    if report.training and verdict.loss == "serious":
        yield _TRAINING_HARMS


def _reading(gauge: Gauge, fidelity: Fidelity) -> Text:
    value = max(gauge.value, 0)
    if gauge.measure == "kl":
        return Text(f"Its KL divergence from float is {value:.4f}.", f"相对浮点模型的 KL 散度为 {value:.4f}。")
    if gauge.measure == "characters":
        return _share_that_differs(value, _COMPARED[tasks.FORMULA.name])
    if gauge.measure == "labels":
        score = Text("F1", "F1 ") if fidelity.drop_unit.endswith("F1") else Text("accuracy", "准确率")
        if value == 0:
            return Text(f"By your labels, it loses no {score.english}.", f"按你的标注，{score.chinese}没有下降。")
        return Text(
            f"By your labels, it loses {value:.2f} points of {score.english}.",
            f"按你的标注，{score.chinese}下降 {value:.2f} 个百分点。",
        )
    return _distance(value, fidelity)


def _distance(percent: float, fidelity: Fidelity) -> Text:
    """What `Measurement.distance` stands for."""
    if fidelity.f1_agreement is not None:
        return _shortfall(percent, Text("F1", "F1"))
    if fidelity.cosine is not None or fidelity.task == tasks.EMBEDDING.name:
        return _shortfall(percent, Text("cosine", "余弦相似度"))
    if fidelity.agreement is not None:
        return _share_that_differs(percent, _COMPARED.get(fidelity.task, _ANSWERS))
    if fidelity.rank_correlation is not None:
        return _shortfall(percent, Text("rank correlation", "排序相关系数"))
    return Text(f"Its output error is {percent:.2f}%.", f"输出误差为 {percent:.2f}%。")


def _share_that_differs(percent: float, things: Text) -> Text:
    return Text(
        f"{percent:.2f}% of its {things.english} differ from float's.",
        f"{percent:.2f}% 的{things.chinese}与浮点模型不同。",
    )


def _shortfall(percent: float, score: Text) -> Text:
    return Text(
        f"Its {score.english} against float is {100 - percent:.2f}%, a loss of {percent:.2f}%.",
        f"以浮点模型为准，其{set_off(score.chinese)}为 {100 - percent:.2f}%，损失 {percent:.2f}%。",
    )


def _limits(gauge: Gauge) -> Text:
    negligible = _in_unit(gauge.negligible, gauge)
    serious = _in_unit(gauge.serious, gauge)
    return Text(
        f"Up to {negligible.english} is negligible, and over {serious.english} is serious.",
        f"不超过{set_off(negligible.chinese)}可以忽略，超过{set_off(serious.chinese)}属于严重。",
    )


def _in_unit(limit: float, gauge: Gauge) -> Text:
    if gauge.measure == "labels":
        return Text(counted(int(limit), "point"), f"{limit:g} 个百分点")
    return Text.same(f"{limit:g}" if gauge.measure == "kl" else f"{limit:g}%")


def _little_data(fidelity: Fidelity, enough_samples: int) -> Text:
    if fidelity.perplexity is not None:
        return Text(
            f"The check had only {fidelity.predictions} tokens, which proves little. It needs {ENOUGH_TOKENS:,}.",
            f"检验只用了 {fidelity.predictions} 个 token，说服力有限，至少需要 {ENOUGH_TOKENS} 个。",
        )
    if fidelity.samples >= enough_samples and fidelity.findings is not None:
        return Text(
            f"The model finds only {counted(fidelity.findings, 'answer')} in this data, which proves little. "
            f"It needs {enough_samples}.",
            f"模型在这些数据中只找到 {fidelity.findings} 个结果，说服力有限，至少需要 {enough_samples} 个。",
        )
    return Text(
        f"The check had only {counted(fidelity.samples, 'sample')}, which proves little. It needs {enough_samples}.",
        f"检验只用了 {fidelity.samples} 个样本，说服力有限，至少需要 {enough_samples} 个。",
    )


def invitation(verdict: Verdict) -> Text:
    """What comes before the next command."""
    if verdict.aim == "check" and verdict.doubts == ["little data"]:
        return _ON_MORE_DATA
    return _AIMS[verdict.aim or "fidelity"]


def opening_lines(report: Report) -> Iterator[str]:
    """For a terminal or a log. A report of files alone has none."""
    verdict = report.verdict
    if verdict is None:
        return
    yield headline(report, verdict).english
    for ground in grounds(report, verdict):
        yield ground.english
    if verdict.next_command:
        yield f"{invitation(verdict).english} {verdict.next_command}"
