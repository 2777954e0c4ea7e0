"""Grades a quantized model's loss of quality by its task's limits, and words the verdict for the top of the report."""

from collections.abc import Iterable, Iterator, Mapping

from . import tasks
from .fidelity import Measurement
from .report import Caveat, Fidelity, Goal, GradedMetric, Loss, Report, Speed, Verdict
from .speed import SLOWDOWN_THRESHOLD, SPEEDUP_THRESHOLD
from .summary import compared_things
from .tasks import CHARACTER_LIMITS, KL_LIMITS, LABEL_LIMITS
from .text import Text, join_sentences, pad_latin, pluralize, translate

_ENOUGH_TOKENS = 2000
_GRADES_BEST_FIRST: tuple[Loss, ...] = ("negligible", "unknown", "noticeable", "serious")
_LABEL_UNITS = ("points of accuracy", "points of F1")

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


def grade(measured: Measurement, data_doubts: Iterable[Caveat] = ()) -> Verdict:
    """Grades a measurement by its worst metric. `data_doubts` say what is wrong with the evaluation data."""
    metric = max(_graded_metrics(measured), key=lambda each: _GRADES_BEST_FIRST.index(_grade_metric(each)))
    doubts = list(data_doubts)
    if _has_little_data(measured):
        doubts.append("little data")
    enough = measured.task.enough_samples
    return Verdict(loss=_grade_metric(metric), doubts=doubts, metric=metric, enough_samples=enough)


def grade_by_stages(stages: Mapping[str, Report]) -> Verdict:
    """Grades a model that was not measured as a whole.

    A PaddleX pipeline gets the worst grade among its models (`stages`). Any other model is graded "unknown".
    """
    verdicts = [stage.verdict.model_copy(update={"stage": name}) for name, stage in stages.items() if stage.verdict]
    return max(verdicts, key=lambda each: _GRADES_BEST_FIRST.index(each.loss), default=Verdict(loss="unknown"))


def _grade_metric(metric: GradedMetric) -> Loss:
    value = round(metric.value, 9)  # 1 - 0.98 is a little over 2%
    if value <= metric.negligible:
        return "negligible"
    return "noticeable" if value <= metric.serious else "serious"


def _graded_metrics(measured: Measurement) -> Iterator[GradedMetric]:
    """Yields the figures that the task is graded by, each with its limits."""
    fidelity = measured.fidelity
    if measured.task.limits is None:
        yield GradedMetric("kl", fidelity.kl or 0, *KL_LIMITS)
        if fidelity.edit_distance is not None:
            yield GradedMetric("characters", 100 * fidelity.edit_distance, *CHARACTER_LIMITS)
        return
    distance = GradedMetric("answers", measured.distance, *measured.task.limits)
    has_labels = fidelity.drop_unit in _LABEL_UNITS
    if has_labels:
        yield GradedMetric("labels", fidelity.drop, *LABEL_LIMITS)
    # If over 10% of the outputs change, the grade is serious even when accuracy holds.
    if not has_labels or _grade_metric(distance) == "serious":
        yield distance


def _has_little_data(measured: Measurement) -> bool:
    """Returns whether too few tokens, samples or found items were compared for the grade to be trusted."""
    fidelity = measured.fidelity
    enough = measured.task.enough_samples
    if measured.task is tasks.LANGUAGE_MODEL:
        return (fidelity.predictions or 0) < _ENOUGH_TOKENS
    has_few_findings = fidelity.findings is not None and fidelity.findings < enough  # an F1 counts only found items
    return fidelity.samples < enough or has_few_findings


def headline(report: Report, verdict: Verdict) -> Text:
    """Returns the report's first line: how much smaller and faster the quantized model is, and its grade."""
    percent = int(100 * (1 - (report.size.ratio or 1)) + 0.5)
    smaller = Text(f"{percent}% smaller", f"体积减小 {percent}%") if percent > 0 else Text("No smaller", "体积没有减小")
    if report.speed is None:
        savings = Text(f"{smaller.english}. Its speed was not measured.", f"{smaller.chinese}，未测速度。")
    else:
        faster = _describe_speed(report.speed)
        savings = Text(f"{smaller.english}, and {faster.english}.", f"{smaller.chinese}，{faster.chinese}。")
    return join_sentences(savings, _SEEMS_NEGLIGIBLE if verdict.only_seems_negligible else _LOSSES[verdict.loss])


def _describe_speed(speed: Speed) -> Text:
    baseline = translate(speed.baseline or "float")
    if speed.speedup < SLOWDOWN_THRESHOLD:
        return Text(
            f"slower than {baseline.english}, at {speed.speedup:.2f} of its speed",
            f"速度反而只有{pad_latin(baseline.chinese)}的 {speed.speedup:.2f} 倍",
        )
    if speed.speedup < SPEEDUP_THRESHOLD:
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
    if verdict.metric:
        yield join_sentences(_describe_metric(verdict.metric, fidelity), _describe_limits(verdict.metric))
    yield from (text for doubt, text in _CAVEATS.items() if doubt in verdict.doubts)
    if "little data" in verdict.doubts and verdict.enough_samples:
        yield _describe_little_data(fidelity, verdict.enough_samples)
    if report.training and verdict.loss == "serious":
        yield _TRAINING_HARMS


def _describe_metric(metric: GradedMetric, fidelity: Fidelity) -> Text:
    value = max(metric.value, 0)
    if metric.measure == "kl":
        return Text(f"Its KL divergence from float is {value:.4f}.", f"相对浮点模型的 KL 散度为 {value:.4f}。")
    if metric.measure == "characters":
        return _describe_changed_share(value, compared_things(tasks.FORMULA.name))
    if metric.measure == "labels":
        score = Text("F1", "F1 ") if fidelity.drop_unit.endswith("F1") else Text("accuracy", "准确率")
        if value == 0:
            return Text(f"By your labels, it loses no {score.english}.", f"按你的标注，{score.chinese}没有下降。")
        return Text(
            f"By your labels, it loses {value:.2f} points of {score.english}.",
            f"按你的标注，{score.chinese}下降 {value:.2f} 个百分点。",
        )
    return _describe_distance(value, fidelity)


def _describe_distance(percent: float, fidelity: Fidelity) -> Text:
    """Describes the distance from the float model (`Measurement.distance`) in the terms of the task's own measure."""
    if fidelity.f1_agreement is not None:
        return _describe_shortfall(percent, Text("F1", "F1"))
    if fidelity.cosine is not None or fidelity.task == tasks.EMBEDDING.name:
        return _describe_shortfall(percent, Text("cosine", "余弦相似度"))
    if fidelity.agreement is not None:
        return _describe_changed_share(percent, compared_things(fidelity.task))
    if fidelity.rank_correlation is not None:
        return _describe_shortfall(percent, Text("rank correlation", "排序相关系数"))
    return Text(f"Its output error is {percent:.2f}%.", f"输出误差为 {percent:.2f}%。")


def _describe_changed_share(percent: float, things: Text) -> Text:
    return Text(
        f"{percent:.2f}% of its {things.english} differ from float's.",
        f"{percent:.2f}% 的{things.chinese}与浮点模型不同。",
    )


def _describe_shortfall(percent: float, score: Text) -> Text:
    """Describes a score that is `percent` points below a perfect match with the float model."""
    return Text(
        f"Its {score.english} against float is {100 - percent:.2f}%, a loss of {percent:.2f}%.",
        f"以浮点模型为准，其{pad_latin(score.chinese)}为 {100 - percent:.2f}%，损失 {percent:.2f}%。",
    )


def _describe_limits(metric: GradedMetric) -> Text:
    negligible = _format_limit(metric.negligible, metric)
    serious = _format_limit(metric.serious, metric)
    return Text(
        f"Up to {negligible.english} is negligible, and over {serious.english} is serious.",
        f"不超过{pad_latin(negligible.chinese)}可以忽略，超过{pad_latin(serious.chinese)}属于严重。",
    )


def _format_limit(limit: float, metric: GradedMetric) -> Text:
    if metric.measure == "labels":
        return Text(pluralize(int(limit), "point"), f"{limit:g} 个百分点")
    return Text.same(f"{limit:g}" if metric.measure == "kl" else f"{limit:g}%")


def _describe_little_data(fidelity: Fidelity, enough_samples: int) -> Text:
    if fidelity.perplexity is not None:
        return Text(
            f"The check had only {fidelity.predictions} tokens, which proves little. It needs {_ENOUGH_TOKENS:,}.",
            f"检验只用了 {fidelity.predictions} 个 token，说服力有限，至少需要 {_ENOUGH_TOKENS} 个。",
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
    if verdict.goal == "check" and verdict.doubts == ["little data"]:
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
