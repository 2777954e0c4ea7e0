"""The body of a report: the table that compares the float and the quantized model, and the lines of detail below it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from . import tasks
from .report import Budget, Fidelity, Report, Speed
from .text import EMPTY, Text, join_sentences, join_texts, pad_latin, pluralize, size_text, translate

ROOT_LAYER_NAME = "the model's own weights"  # shown for the root layer, whose name is empty
_MAX_LISTED_LAYERS = 4
_SEMICOLON = Text("; ", "；")


class TableRow(NamedTuple):
    """One metric of the comparison, with its formatted figures for the float and the quantized model."""

    title: Text
    meaning: Text
    reference: str = ""
    quantized: str = ""
    change: Text = EMPTY


_WEIGHTS = Text("Weights", "权重体积"), Text("The size of the weights' files.", "权重文件的大小。")
_PERPLEXITY_MEANING = Text(
    "How unsure the model is of the text's next token. Lower is better.", "模型对下一个 token 的不确定程度，越低越好。"
)
_F1_MEANING = Text("How well it finds what your labels mark, and nothing else.", "按你的标注，综合衡量是否找全、找准。")
_ACCURACIES = {
    tasks.PAGE_READING.name: (
        Text("Characters right", "字符准确率"),
        Text("The share of the labelled characters that it reads.", "标注的字符中读对的比例。"),
    ),
    tasks.SPAN_EXTRACTION.name: (
        Text("Exact match", "完全匹配率"),
        Text("The share of its answers that equal one of yours.", "与你的某个答案完全相同的比例。"),
    ),
}

# The fields of `Fidelity` that have no figure for the float model, with their titles and formats.
_RELATIVE_METRICS = {
    "f1_agreement": (Text("F1 against float", "相对浮点的 F1"), ".2%"),
    "cosine": (Text("Cosine", "余弦相似度"), ".4f"),
    "top5_overlap": (Text("Top-5 overlap", "前 5 近邻重合率"), ".2%"),
    "rank_correlation": (Text("Rank correlation", "排序相关系数"), ".4f"),
    "kl": (Text("KL from float", "KL 散度"), ".4f"),
    "agreement": (Text("Agreement", "一致率"), ".2%"),
    "equal_outputs": (Text("Equal outputs", "输出相同率"), ".2%"),
    "edit_distance": (Text("Edit distance", "编辑距离"), ".2%"),
    "relative_error": (Text("Output error", "输出误差"), ".2%"),
}
# What each of those fields means. The meaning of "agreement" depends on the task.
_MEANINGS = {
    "f1_agreement": Text(
        "How well it finds what float finds, and nothing else.", "以浮点模型的结果为准，综合衡量是否找全、找准。"
    ),
    "cosine": Text(
        "How closely its vectors point where float's do. 1 is the same.", "向量方向与浮点模型的接近程度，1 表示相同。"
    ),
    "top5_overlap": Text(
        "The share of each text's five nearest texts that stay the same.", "与每条文本最相近的 5 条中，保持不变的比例。"
    ),
    "rank_correlation": Text(
        "How closely it orders passages as float does. 1 is the same.", "排序与浮点模型的一致程度，1 表示相同。"
    ),
    "kl": Text("How far its probabilities are from float's. 0 is the same.", "输出概率与浮点模型的差距，0 表示相同。"),
    "equal_outputs": Text("The share of its texts that equal float's.", "生成的文本与浮点模型完全相同的比例。"),
    "edit_distance": Text("The share of its characters that differ from float's.", "与浮点模型不同的字符所占的比例。"),
    "relative_error": Text(
        "How far its worst output is from float's, as a share of its size.", "误差最大的输出相对浮点模型的误差。"
    ),
}


# The things that each task compares, whether with the float model's outputs or with the labels.
_TOKENS = Text("likeliest next tokens", "最可能的下一个 token")
_COMPARED_THINGS = {
    tasks.LANGUAGE_MODEL.name: _TOKENS,
    tasks.TEXT_TO_TEXT.name: _TOKENS,
    tasks.DOCUMENT_READING.name: _TOKENS,
    tasks.TEXT_MATCH.name: Text("lines of text", "文本行"),
    tasks.PAGE_READING.name: Text("lines of text", "文本行"),
    tasks.BOXES.name: Text("boxes", "检测框"),
    tasks.TABLE_STRUCTURE.name: Text("table tags", "表格结构标记"),
    tasks.FORMULA.name: Text("characters", "字符"),
    tasks.MASKS.name: Text("foreground pixels", "前景像素"),
}


def compared_things(task: str) -> Text:
    """Returns the plural noun for what a task's agreement counts, such as "boxes"."""
    return _COMPARED_THINGS.get(task, Text("answers", "结果"))


def comparison_rows(report: Report) -> Iterator[TableRow]:
    """Yields the table's rows for size, speed and fidelity."""
    size = report.size
    if size.float_bytes is None:
        yield TableRow(*_WEIGHTS, quantized=size_text(size.bytes))
    else:
        change = Text(f"{size.ratio:.2f} of the size", f"原来的 {size.ratio:.0%}")
        yield TableRow(*_WEIGHTS, size_text(size.float_bytes), size_text(size.bytes), change)
    if report.speed:
        yield from _speed_rows(report.speed)
    if report.fidelity:
        yield from fidelity_rows(report.fidelity)


def _speed_rows(speed: Speed) -> Iterator[TableRow]:
    baseline = speed.baseline or "float"
    if speed.tokens_per_second:
        tokens = speed.prompt_tokens
        work = Text(f"Writing after a prompt of {tokens} tokens", f"在 {tokens} 个 token 的提示之后生成")
        cells = _speed_cells(speed.float_tokens_per_second, speed.tokens_per_second, baseline, speed)
        yield TableRow(Text("Decode tokens/s", "生成（token/秒）"), _describe_timing(work, speed), *cells)

        work = Text(f"Reading a prompt of {tokens} tokens", f"读入 {tokens} 个 token 的提示")
        cells = _speed_cells(speed.float_prompt_tokens_per_second, speed.prompt_tokens_per_second, baseline)
        yield TableRow(Text("Prompt tokens/s", "读入（token/秒）"), _describe_timing(work, speed), *cells)
        return
    cells = _speed_cells(speed.float_samples_per_second, speed.samples_per_second, baseline, speed)
    yield TableRow(Text("Samples/s", "样本数/秒"), _describe_timing(_describe_samples(speed), speed), *cells)
    for engine, rate in list(speed.baselines.items())[1:]:
        yield TableRow(EMPTY, EMPTY, *_speed_cells(rate, speed.samples_per_second, engine))


def _speed_cells(
    float_rate: float | None, rate: float | None, baseline: str, spread_of: Speed | None = None
) -> tuple[str, str, Text]:
    """Returns a row's last three cells: the float model's rate, the quantized model's rate and their ratio."""
    assert rate
    spread = describe_spread(spread_of) if spread_of else EMPTY
    if float_rate is None:
        return "", _format_rate(rate), spread
    name = translate(baseline)
    ratio = rate / float_rate
    change = Text(f"{ratio:.1f} times {name.english}", f"{pad_latin(name.chinese).lstrip()}的 {ratio:.1f} 倍")
    return _format_rate(float_rate), _format_rate(rate), join_sentences(change, spread) if spread_of else change


def describe_spread(speed: Speed) -> Text:
    """Returns the spread of the speedup or, without one, of the rate, in brackets."""
    low, high = map(_format_rate, speed.speedup_spread or speed.spread or ())
    return Text(f"({low} to {high})", f"（{low} 至 {high}）")


def _format_rate(rate: float) -> str:
    return f"{rate:,.1f}" if rate >= 10 else f"{rate:.2f}"


def _describe_samples(speed: Speed) -> Text:
    if speed.sample_tokens:
        return Text(f"Texts of {speed.sample_tokens} tokens on average", f"文本平均 {speed.sample_tokens} 个 token")
    if speed.sample_shape:
        shape = " x ".join(map(str, speed.sample_shape))
        return Text(f"Inputs of a size such as {shape}", f"输入尺寸如 {shape}")
    return Text("Your samples", "你的样本")


def _describe_timing(work: Text, speed: Speed) -> Text:
    return Text(
        f"{work.english}, at batch size {speed.batch_size}, on {pluralize(speed.threads, 'thread')} of this CPU.",
        f"{work.chinese}，批大小 {speed.batch_size}，本机 CPU {speed.threads} 线程。",
    )


def _score_cells(float_score: float, score: float) -> tuple[str, str, Text]:
    points = 100 * (score - float_score)
    return f"{float_score:.2%}", f"{score:.2%}", Text(f"{points:+.2f} points", f"{points:+.2f} 个百分点")


def fidelity_rows(fidelity: Fidelity) -> Iterator[TableRow]:
    """Yields a row for each measure of quality that was taken."""
    things = compared_things(fidelity.task)
    match = Text(f"The share of its {things.english} that match", f"{pad_latin(things.chinese).lstrip()}一致的比例")
    if fidelity.task == tasks.EMBEDDING.name:
        match = Text("The mean cosine of its vectors with", "向量的平均余弦相似度")
    if fidelity.perplexity is not None:
        cells = f"{fidelity.float_perplexity:,.2f}", f"{fidelity.perplexity:,.2f}", Text.same(f"{fidelity.drop:+.2f}%")
        yield TableRow(Text("Perplexity", "困惑度"), _PERPLEXITY_MEANING, *cells)
    if fidelity.accuracy is not None and fidelity.float_accuracy is not None:
        meaning = Text(f"{match.english} your labels.", f"与你的标注相比，{match.chinese}。")
        title, meaning = _ACCURACIES.get(fidelity.task, (Text("Accuracy", "准确率"), meaning))
        yield TableRow(title, meaning, *_score_cells(fidelity.float_accuracy, fidelity.accuracy))
    if fidelity.f1 is not None and fidelity.float_f1 is not None:
        yield TableRow(Text.same("F1"), _F1_MEANING, *_score_cells(fidelity.float_f1, fidelity.f1))

    meanings = _MEANINGS | {"agreement": Text(f"{match.english} float's.", f"与浮点模型相比，{match.chinese}。")}
    for field, (title, style) in _RELATIVE_METRICS.items():
        figure = getattr(fidelity, field)
        if figure is not None:
            yield TableRow(title, meanings[field], quantized=format(figure, style))


def candidate_rows(budget: Budget) -> Iterator[tuple[Text, ...]]:
    """Yields a heading, and then a row for each model that the search measured, the smallest first."""
    unit = translate(budget.unit or "")
    loss = Text(f"Loss ({unit.english})", f"损失（{unit.chinese}）")
    yield _WEIGHTS[0], loss, Text(f"Within {budget.limit:g}", f"不超过 {budget.limit:g}"), Text("Layers", "量化的层")
    for each in sorted(budget.candidates, key=lambda each: each.bytes):
        outcome = Text("yes", "是") if each.passes else Text("no", "否")
        if each.is_chosen:
            outcome = Text(f"{outcome.english}, chosen", f"{outcome.chinese}，已选用")
        yield Text.same(size_text(each.bytes)), Text.same(f"{each.loss:.3g}"), outcome, _count_layers(each.layers)


def detail_lines(report: Report) -> Iterator[Text]:
    """Yields the lines below the table."""
    yield _scheme_line(report)
    yield from layer_lines(report)
    yield from _runtime_lines(report)
    for name, stage in report.stages.items():
        yield from _stage_lines(name, stage, with_figures=not report.fidelity)
    yield from _evaluation_training_and_budget_lines(report)
    yield from note_lines(report)


def note_lines(report: Report) -> Iterator[Text]:
    """Yields the notes, and the paths of the quantized folder and of the page with the user's samples."""
    for note in map(translate, report.notes):
        yield Text(f"Note: {note.english}", f"备注：{note.chinese}")
    if report.work_dir is not None:
        yield Text(f"Wrote {report.work_dir}", f"已写入 {report.work_dir}")
    if report.samples_page is not None:
        yield Text(
            f"Your samples, with both models' answers, are in {report.samples_page}. It is no part of the model.",
            f"你的样本和两个模型的输出见 {report.samples_page}。该文件不属于模型。",
        )


def _scheme_line(report: Report) -> Text:
    """Returns the line that names the scheme, the algorithm and the calibration data."""
    scheme = report.recipe.get("scheme")
    algorithm = report.recipe.get("algorithm")
    parts = [Text(f"Scheme: {scheme} by {algorithm}", f"方案：{scheme}，算法 {algorithm}")]
    if report.recipe.get("rotate"):
        parts.append(Text("rotated, so that it cannot be exported", "已旋转，因此不能导出"))
    if report.recipe.get("static_activations"):
        parts.append(Text("with static activations", "激活使用固定的缩放系数"))
    line = join_texts(parts, Text(", ", "，"))
    if not report.calibration:
        return line
    if "tokens" in report.calibration:
        count = report.calibration["tokens"]
        amount = Text(f"{count:,} tokens", f"{count} 个 token")
        data = translate("built-in text")
    else:
        count = report.calibration["samples"]
        amount = Text(pluralize(count, "sample"), f"{count} 个样本")
        data = translate("built-in data")
    if report.recipe.get("calib"):
        data = Text.same(report.recipe["calib"])
    return Text(
        f"{line.english}, calibrated on {amount.english} of {data.english}",
        f"{line.chinese}。校准数据：{data.chinese}，{amount.chinese}",
    )


def _count_layers(layers: Mapping[str, int]) -> Text:
    counts = [Text(f"{count} in {kind}", f"{count} 层为 {translate(kind).chinese}") for kind, count in layers.items()]
    return join_texts(counts, _SEMICOLON)


def layer_lines(report: Report) -> Iterator[Text]:
    """Yields how many layers have each format, and why any stay in float."""
    if report.layers:
        layers = _count_layers(report.layers)
        yield Text(f"Layers: {layers.english}", f"量化的层：{layers.chinese}")
    for kind, count in (report.kv_cache or {}).items():
        scales = Text("a scale per token and head", "每个 token 的每个头一个缩放系数")
        if kind == "static":
            scales = Text("static scales", "固定的缩放系数")
        yield Text(
            f"KV cache: int8 in {count} layers, with {scales.english}", f"KV 缓存：{count} 层为 int8，{scales.chinese}"
        )

    by_reason = defaultdict(list)
    for name, reason in report.float_layers.items():
        by_reason[reason].append(name or ROOT_LAYER_NAME)
    for reason, names in by_reason.items():
        listed = _list_layers(names)
        yield Text(
            f"In float: {listed.english} ({reason})", f"保持浮点：{listed.chinese}（{translate(reason).chinese}）"
        )


def _list_layers(names: list[str]) -> Text:
    first = ", ".join(names[:_MAX_LISTED_LAYERS])
    if len(names) <= _MAX_LISTED_LAYERS:
        return Text.same(first)
    return Text(f"{first} and {len(names) - _MAX_LISTED_LAYERS} more", f"{first} 等 {len(names)} 层")


def _runtime_lines(report: Report) -> Iterator[Text]:
    """Yields the lines that say how the model runs: on which path and kernels, or on which inference engine."""
    runtime = report.runtime
    if runtime:
        path, reason, kernels = (translate(each).chinese for each in (runtime.path, runtime.reason, runtime.kernels))
        yield Text(
            f"Path: {runtime.path} ({runtime.reason}); kernels: {runtime.kernels}",
            f"运行方式：{path}（{reason}）；算子库：{kernels}",
        )
    if report.engine:
        yield Text(f"Engine: {report.engine}", f"推理引擎：{report.engine}")


def _stage_lines(name: str, stage: Report, with_figures: bool) -> Iterator[Text]:
    """Yields the lines on one model of a PaddleX pipeline: its layers and, if `with_figures` is set, its fidelity."""
    layers = _count_layers(stage.layers)
    yield Text(f"Layers of {name}: {layers.english}", f"{name}：{layers.chinese}")
    if stage.fidelity and with_figures:
        rows = fidelity_rows(stage.fidelity)
        named = [Text(f"{row.title.english} {row.quantized}", f"{row.title.chinese} {row.quantized}") for row in rows]
        figures = join_texts(named, _SEMICOLON)
        count = stage.fidelity.samples
        yield Text(f"{name}, on {count} samples: {figures.english}", f"{name}（{count} 个样本）：{figures.chinese}")


def _describe_kept_step(losses: Mapping[int, float], step: int) -> Text:
    if step == 0:
        return Text(
            "No step did better on held-out samples, so the calibrated start was kept",
            "训练后在留出样本上没有更好，因此保留了校准得到的起点",
        )
    return Text(
        f"Kept step {step}, where the held-out loss had gone from {losses[0]:.3g} to {losses[step]:.3g}",
        f"保留了第 {step} 步，留出样本上的损失从 {losses[0]:.3g} 降到 {losses[step]:.3g}",
    )


def _evaluation_training_and_budget_lines(report: Report) -> Iterator[Text]:
    """Yields a line each on the evaluation data, the training, and the user's limit on loss or size, if they apply."""
    if report.fidelity:
        count = report.fidelity.samples
        data = translate(report.fidelity.data or "the data given")
        task = translate(report.fidelity.task)
        yield Text(
            f"Checked on {pluralize(count, 'sample')} of {data.english} ({task.english})",
            f"检验数据：{data.chinese}，{count} 个样本（{task.chinese}）",
        )
    training = report.training
    if training:
        yield Text(
            f"Trained for {pluralize(training.steps, 'step')} on {pluralize(training.samples, 'sample')}, "
            f"by {training.loss}",
            f"用 {training.samples} 个样本训练了 {training.steps} 步（{translate(training.loss).chinese}）",
        )
    if training and training.kept_step is not None:
        yield _describe_kept_step(training.held_out_losses, training.kept_step)
    if report.budget:
        outcome = Text("met", "已满足") if report.budget.met else Text("not met", "未满足")
        count = len(report.budget.raised)
        yield Text(
            f"Budget: {outcome.english}, with {pluralize(count, 'layer')} given more bits",
            f"限额：{outcome.chinese}，{count} 层提高了位宽",
        )
