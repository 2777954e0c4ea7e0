"""The lines that a report opens with."""

from collections.abc import Iterator

from .chinese import translated
from .report import Aim, Fidelity, Gauge, Loss, Report, Size, Speed, Verdict
from .speed import NO_FASTER, SLOWER
from .text import Text, sentences, set_off
from .verdict import ENOUGH_TOKENS

_LOSSES: dict[Loss, Text] = {
    "negligible": Text("The loss is negligible.", "精度损失可以忽略。"),
    "noticeable": Text("The loss is noticeable.", "精度损失比较明显。"),
    "serious": Text("The loss is serious.", "精度损失严重。"),
    "unknown": Text("The loss is unknown.", "精度损失未知。"),
}
_AIMS: dict[Aim, Text] = {
    "check": Text("For a better check, on your own data:", "要得到更可靠的结论，请用你自己的数据检验："),
    "fidelity": Text("To lose less, try:", "要减少损失，请尝试："),
    "speed": Text("For more speed, try:", "要提高速度，请尝试："),
}
_NOISE = Text(
    "It was checked only on random input. That shows that it runs, and nothing about its answers.",
    "检验只用了随机输入，只能说明模型可以运行，不能说明结果是否正确。",
)
_BUILT_IN = Text(
    "It was checked on built-in data, which says little about your own.",
    "检验用的是内置数据，难以代表你自己的数据。",
)


def headline(report: Report, verdict: Verdict) -> Text:
    smaller = _smaller(report.size)
    if report.speed is None:
        gain = Text(f"{smaller.english}, and not timed.", f"{smaller.chinese}，未测速度。")
    else:
        faster = _faster(report.speed)
        gain = Text(f"{smaller.english}, and {faster.english}.", f"{smaller.chinese}，{faster.chinese}。")
    return sentences(gain, _LOSSES[verdict.loss])


def _smaller(size: Size) -> Text:
    percent = int(100 * (1 - (size.ratio or 1)) + 0.5)
    if percent <= 0:
        return Text("No smaller", "体积没有减小")
    return Text(f"{percent}% smaller", f"体积减小 {percent}%")


def _faster(speed: Speed) -> Text:
    baseline = translated(speed.baseline or "float")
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
        yield _reading(verdict.gauge)
    if "noise" in verdict.doubts:
        yield _NOISE
    if "built-in data" in verdict.doubts:
        yield _BUILT_IN
    if "little data" in verdict.doubts and verdict.enough_samples:
        yield _little_data(fidelity, verdict.enough_samples)


def _reading(gauge: Gauge) -> Text:
    value = max(gauge.value, 0)
    readings = {
        "kl": Text(f"Its KL divergence from float is {value:.4f}.", f"相对浮点模型的 KL 散度为 {value:.4f}。"),
        "labels": Text(f"By your labels, it loses {value:.2f} points.", f"按你的标注，得分下降 {value:.2f} 个百分点。"),
        "answers": Text(f"Its answers are {value:.2f}% away from float's.", f"结果与浮点模型相差 {value:.2f}%。"),
        "characters": Text(
            f"{value:.2f}% of its characters differ from float's.", f"{value:.2f}% 的字符与浮点模型不同。"
        ),
    }
    unit = "" if gauge.measure in ("kl", "labels") else "%"
    negligible = f"{gauge.negligible:g}{unit}"
    serious = f"{gauge.serious:g}{unit}"
    limits = Text(
        f"Up to {negligible} is negligible, and over {serious} is serious.",
        f"不超过 {negligible} 为可以忽略，超过 {serious} 为严重。",
    )
    return sentences(readings[gauge.measure], limits)


def _little_data(fidelity: Fidelity, enough_samples: int) -> Text:
    if fidelity.perplexity is not None:
        return Text(
            f"The check had only {fidelity.predictions} tokens, which proves little. It needs {ENOUGH_TOKENS:,}.",
            f"检验只用了 {fidelity.predictions} 个 token，说服力有限，至少需要 {ENOUGH_TOKENS} 个。",
        )
    return Text(
        f"The check had only {fidelity.samples} sample(s), which proves little. It needs {enough_samples}.",
        f"检验只用了 {fidelity.samples} 个样本，说服力有限，至少需要 {enough_samples} 个。",
    )


def invitation(verdict: Verdict) -> Text:
    """What comes before the next command."""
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
