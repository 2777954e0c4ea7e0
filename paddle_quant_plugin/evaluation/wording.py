"""Words the verdict, for the top of the report."""

from collections.abc import Iterator

from . import tasks
from .estimates import CONFIDENCE
from .report import Caveat, Fidelity, Goal, Harm, Loss, Measure, Report, Speed, Verdict
from .speed import judge_speed
from .summary import compared_things
from .text import Text, join_sentences, pad_latin, pluralize, translate

_GRADES: dict[Loss, str] = {"negligible": "可以忽略", "noticeable": "比较明显", "serious": "严重"}
_LOSSES: dict[Loss, Text] = {
    "negligible": Text("The loss is negligible.", "精度损失可以忽略。"),
    "noticeable": Text("The loss is noticeable.", "精度损失比较明显。"),
    "serious": Text("The loss is serious.", "精度损失严重。"),
    "unknown": Text("The loss is unknown.", "精度损失未知。"),
}
_SEEMS_NEGLIGIBLE = Text("The loss seems negligible, but the check is weak.", "精度损失似乎可以忽略，但检验不够充分。")
_ON_MORE_DATA = Text("For a better check, on more data:", "要得到更可靠的结论，请用更多数据检验：")
_GOALS: dict[Goal, Text] = {
    "check": Text("For a better check, on your own data:", "要得到更可靠的结论，请用你自己的数据检验："),
    "fidelity": Text("To lose less, try:", "要减少损失，请尝试："),
    "speed": Text("For more speed, try:", "要提高速度，请尝试："),
}
_CAVEATS: dict[Caveat, Text] = {
    "noise": Text(
        "It was checked only on random input. That shows that it runs, and nothing about its answers.",
        "检验只用了随机输入，只能说明模型可以运行，不能说明结果是否正确。",
    ),
    "built-in data": Text(
        "It was checked on built-in data. Your own may lose more or less.",
        "检验用的是内置数据，在你自己的数据上损失可能不同。",
    ),
    "poor labels": Text(
        "The float model meets few of your labels, so they cannot show a loss. Check that they are this model's.",
        "浮点模型本身就很少答对你的标注，因此标注无法反映损失。请确认标注与该模型对应。",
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
# What each measure says of its figure. The slot {things} takes what the task compares, and {score} what labels score.
_HARMS: dict[Measure, Text] = {
    "labels": Text("By the labels, it loses {figure} points of {score}", "按标注，{score}下降 {figure} 个百分点"),
    "answers": Text(
        "Judged by how sure float was where they differ, it loses {figure} points of {score}",
        "按浮点模型对不同结果的把握估计，{score}下降 {figure} 个百分点",
    ),
    "changes": Text("{figure}% of its {things} differ from float's", "{figure}% 的{things}与浮点模型不同"),
    "kl": Text("Its KL divergence from float is {figure}", "相对浮点模型的 KL 散度为 {figure}"),
    "characters": Text(
        "{figure}% of its characters differ where float was sure", "{figure}% 的字符在浮点模型有把握之处发生了变化"
    ),
    "cosine": Text(
        "Its vectors lose {figure}% of their cosine with float's", "向量与浮点模型的余弦相似度损失 {figure}%"
    ),
    "ranking": Text("It loses {figure}% of its rank correlation with float", "与浮点模型的排序相关系数损失 {figure}%"),
    "outputs": Text("Its output error is {figure}%", "输出误差为 {figure}%"),
    "scores": Text("Its boxes' scores move by {figure} points on average", "检测框的得分平均变化 {figure} 个百分点"),
    "order": Text(
        "{figure}% of the steps in its reading order go backwards", "阅读顺序中有 {figure}% 的相邻项前后颠倒"
    ),
    "extra text": Text(
        "{figure}% of its characters are more than float reads", "有 {figure}% 的字符是浮点模型没有读出的"
    ),
}
_GAIN = Text("By the labels, it gains {figure} points of {score}", "按标注，{score}提高 {figure} 个百分点")
_IN_POINTS = ("labels", "answers", "scores")
_SCORES = {"accuracy": "准确率", "F1": "F1 ", "character accuracy": "字符准确率"}


def headline(report: Report, verdict: Verdict) -> Text:
    """Returns the report's first line: how much smaller and faster the quantized model is, and its grade."""
    percent = int(100 * (1 - (report.size.ratio or 1)) + 0.5)
    smaller = Text(f"{percent}% smaller", f"体积减小 {percent}%") if percent > 0 else Text("No smaller", "体积没有减小")
    if report.speed is None or report.speed.speedup is None:
        savings = Text(f"{smaller.english}. Its speed was not measured.", f"{smaller.chinese}，未测速度。")
    else:
        faster = _describe_speed(report.speed)
        savings = Text(f"{smaller.english}, and {faster.english}.", f"{smaller.chinese}，{faster.chinese}。")
    return join_sentences(savings, _SEEMS_NEGLIGIBLE if verdict.only_seems_negligible else _LOSSES[verdict.loss])


def _describe_speed(speed: Speed) -> Text:
    baseline = translate(speed.baseline or "float")
    outcome = judge_speed(speed)
    if outcome == "slower":
        return Text(
            f"slower than {baseline.english}, at {speed.speedup:.2f} of its speed",
            f"速度反而只有{pad_latin(baseline.chinese)}的 {speed.speedup:.2f} 倍",
        )
    if outcome == "unclear":
        return Text(
            f"its timing was too unsteady to compare with {baseline.english}",
            f"计时波动太大，无法与{pad_latin(baseline.chinese)}比较",
        )
    if outcome == "level":
        return Text(f"no faster than {baseline.english}", f"速度与{pad_latin(baseline.chinese)}相当")
    return Text(
        f"{speed.speedup:.1f} times as fast as {baseline.english}",
        f"速度是{pad_latin(baseline.chinese)}的 {speed.speedup:.1f} 倍",
    )


def explain_verdict(report: Report, verdict: Verdict) -> Iterator[Text]:
    """Yields sentences on the figure that decided the grade, and on each reason why the evaluation proves little."""
    fidelity = (report.stages[verdict.stage] if verdict.stage else report).fidelity
    if fidelity is None:
        yield Text("It was not compared with the float model.", "没有与浮点模型对比。")
        return
    if verdict.stage:
        yield Text(f"The grade is that of its worst stage, {verdict.stage}.", f"评级取自最差的模块 {verdict.stage}。")
    if verdict.harm:
        yield join_sentences(_describe_harm(verdict.harm, fidelity), _describe_limits(verdict.harm))
    if verdict.harm and fidelity.task == tasks.TEXT_EMBEDDING.name:
        yield Text("These limits follow from how far apart the texts lie.", "这些界限取决于文本之间的距离。")
    if verdict.harm and "close call" in verdict.doubts:
        yield _describe_close_call(verdict.harm, verdict.samples_needed, fidelity.samples)
    yield from (text for doubt, text in _CAVEATS.items() if doubt in verdict.doubts)
    if "little data" in verdict.doubts and verdict.samples_needed:
        yield _describe_little_data(fidelity, verdict.samples_needed)


def _describe_harm(harm: Harm, fidelity: Fidelity) -> Text:
    digits = 4 if harm.measure == "kl" else 2
    is_gain = harm.measure == "labels" and round(harm.value, digits) < 0
    figures = (-harm.value, -harm.high, -harm.low) if is_gain else (harm.value, harm.low, harm.high)
    value, low, high = (f"{round(each, digits) + 0:.{digits}f}" for each in figures)
    things = compared_things(fidelity.task)
    score = fidelity.drop_unit.partition("points of ")[2]
    english, chinese = _GAIN if is_gain else _HARMS[harm.measure]
    english = english.format(figure=value, things=things.english, score=score)
    chinese = chinese.format(figure=value, things=things.chinese, score=_SCORES.get(score))
    return Text(
        f"{english} ({CONFIDENCE:.0%} interval: {low} to {high}).",
        f"{chinese}（{CONFIDENCE:.0%} 置信区间：{low} 至 {high}）。",
    )


def _describe_limits(harm: Harm) -> Text:
    unit = "" if harm.measure in ("kl", *_IN_POINTS) else "%"
    negligible = f"{harm.negligible:g}{unit}"
    serious = f"{harm.serious:g}{unit}"
    return Text(
        f"A loss of up to {negligible} is negligible, and over {serious} is serious.",
        f"损失不超过 {negligible} 可以忽略，超过 {serious} 属于严重。",
    )


def _describe_close_call(harm: Harm, samples_needed: int | None, samples: int) -> Text:
    best = harm.grade(harm.low)
    worst = harm.grade(harm.high)
    span = Text(f"The interval runs from {best} to {worst}.", f"该区间从“{_GRADES[best]}”跨到“{_GRADES[worst]}”。")
    if samples_needed is None:
        remedy = Text(
            "The loss is too near a limit for more data to settle that.", "损失太接近界限，增加数据也难以分清。"
        )
    else:
        remedy = Text(
            f"About {samples_needed:,} samples should settle that, where it had {samples:,}.",
            f"大约需要 {samples_needed} 个样本才能分清，目前只有 {samples} 个。",
        )
    return join_sentences(span, remedy)


def _describe_little_data(fidelity: Fidelity, enough_samples: int) -> Text:
    if fidelity.perplexity is not None:
        return Text(
            f"The check had only {fidelity.predictions} tokens, which proves little. It needs {tasks.ENOUGH_TOKENS:,}.",
            f"检验只用了 {fidelity.predictions} 个 token，说服力有限，至少需要 {tasks.ENOUGH_TOKENS} 个。",
        )
    if fidelity.samples >= enough_samples and fidelity.findings is not None:
        return Text(
            f"The model finds only {pluralize(fidelity.findings, 'answer')} in this data, which proves little. "
            f"It needs {enough_samples}.",
            f"模型在这些数据中只找到 {fidelity.findings} 个结果，说服力有限，至少需要 {enough_samples} 个。",
        )
    return Text(
        f"The check had only {pluralize(fidelity.samples, 'sample')}, which proves little. It needs {enough_samples}.",
        f"检验只用了 {fidelity.samples} 个样本，说服力有限，至少需要 {enough_samples} 个。",
    )


def command_caption(verdict: Verdict) -> Text:
    """Returns the words that introduce the suggested command."""
    if verdict.goal == "check" and verdict.doubts in (["little data"], ["close call"]):
        return _ON_MORE_DATA
    return _GOALS[verdict.goal or "fidelity"]


def opening_lines(report: Report) -> Iterator[str]:
    """Yields the verdict in English, for a terminal or a log. A report without a verdict yields nothing."""
    verdict = report.verdict
    if verdict is None:
        return
    yield headline(report, verdict).english
    yield from (reason.english for reason in explain_verdict(report, verdict))
    if verdict.next_command:
        yield f"{command_caption(verdict).english} {verdict.next_command}"
