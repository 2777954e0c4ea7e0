"""The lines below the table: how a result was made, and how it was checked."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from .chinese import translate
from .comparison import fidelity_rows
from .report import Report
from .text import Text, counted, joined

THE_MODEL = "the model's own weights"  # stands for the layer without a name
_LISTED_LAYERS = 4
_SEMICOLON = Text("; ", "；")


def details(report: Report) -> Iterator[Text]:
    yield _scheme_line(report)
    yield from _layer_lines(report)
    yield from _runtime_lines(report)
    for name, stage in report.stages.items():
        yield from _stage_lines(name, stage, with_figures=not report.fidelity)
    yield from _run_lines(report)
    yield from _closing_lines(report)


def outcome_lines(report: Report) -> Iterator[Text]:
    """Yields only what became of the layers, the notes, and where the result lies."""
    yield from _layer_lines(report)
    yield from _closing_lines(report)


def _closing_lines(report: Report) -> Iterator[Text]:
    for note in map(translate, report.notes):
        yield Text(f"Note: {note.english}", f"备注：{note.chinese}")
    if report.work_dir is not None:
        yield Text(f"Wrote {report.work_dir}", f"已写入 {report.work_dir}")
    if report.samples_page is not None:
        yield Text(
            f"Your samples, with both models' answers, are in {report.samples_page}. It is no part of the model.",
            f"你的样本和两个模型的输出见 {report.samples_page}。该文件不属于模型。",
        )


def scheme_text(report: Report) -> str:
    return str(report.recipe.get("scheme")) + (" rotated" if report.recipe.get("rotate") else "")


def _scheme_line(report: Report) -> Text:
    scheme = report.recipe.get("scheme")
    algorithm = report.recipe.get("algorithm")
    parts = [Text(f"Scheme: {scheme} by {algorithm}", f"方案：{scheme}，算法 {algorithm}")]
    if report.recipe.get("rotate"):
        parts.append(Text("rotated", "已旋转"))
    if report.recipe.get("static_activations"):
        parts.append(Text("with static activations", "激活使用固定的缩放系数"))
    line = joined(parts, Text(", ", "，"))
    if not report.calibration:
        return line
    if "tokens" in report.calibration:
        count = report.calibration["tokens"]
        amount = Text(f"{count:,} tokens", f"{count} 个 token")
        data = translate("built-in text")
    else:
        count = report.calibration["samples"]
        amount = Text(counted(count, "sample"), f"{count} 个样本")
        data = translate("built-in data")
    if report.recipe.get("calib"):
        data = Text.same(report.recipe["calib"])
    return Text(
        f"{line.english}, calibrated on {amount.english} of {data.english}",
        f"{line.chinese}。校准数据：{data.chinese}，{amount.chinese}",
    )


def _counted(layers: Mapping[str, int]) -> Text:
    counts = [Text(f"{count} in {kind}", f"{count} 层为 {translate(kind).chinese}") for kind, count in layers.items()]
    return joined(counts, _SEMICOLON)


def _layer_lines(report: Report) -> Iterator[Text]:
    if report.layers:
        layers = _counted(report.layers)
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
        by_reason[reason].append(name or THE_MODEL)
    for reason, names in by_reason.items():
        listed = _listed(names)
        yield Text(
            f"In float: {listed.english} ({reason})", f"保持浮点：{listed.chinese}（{translate(reason).chinese}）"
        )


def _listed(names: list[str]) -> Text:
    first = ", ".join(names[:_LISTED_LAYERS])
    if len(names) <= _LISTED_LAYERS:
        return Text.same(first)
    return Text(f"{first} and {len(names) - _LISTED_LAYERS} more", f"{first} 等 {len(names)} 层")


def _runtime_lines(report: Report) -> Iterator[Text]:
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
    layers = _counted(stage.layers)
    yield Text(f"Layers of {name}: {layers.english}", f"{name}：{layers.chinese}")
    if stage.fidelity and with_figures:
        rows = [(row.metric.title, row.rounded) for row in fidelity_rows(stage.fidelity)]
        named = [Text(f"{title.english} {figure}", f"{title.chinese} {figure}") for title, figure in rows]
        figures = joined(named, _SEMICOLON)
        count = stage.fidelity.samples
        yield Text(f"{name}, on {count} samples: {figures.english}", f"{name}（{count} 个样本）：{figures.chinese}")


def _run_lines(report: Report) -> Iterator[Text]:
    if report.fidelity:
        count = report.fidelity.samples
        data = translate(report.fidelity.data or "the data given")
        task = translate(report.fidelity.task)
        yield Text(
            f"Checked on {counted(count, 'sample')} of {data.english} ({task.english})",
            f"检验数据：{data.chinese}，{count} 个样本（{task.chinese}）",
        )
    training = report.training
    if training:
        yield Text(
            f"Trained for {training.steps} steps on {training.samples:,} samples, by {training.loss}",
            f"用 {training.samples} 个样本训练了 {training.steps} 步（{translate(training.loss).chinese}）",
        )
    if report.budget:
        outcome = Text("met", "已满足") if report.budget.met else Text("not met", "未满足")
        count = len(report.budget.raised)
        yield Text(
            f"Budget: {outcome.english}, with {counted(count, 'layer')} given more bits",
            f"限额：{outcome.chinese}，{count} 层提高了位宽",
        )
