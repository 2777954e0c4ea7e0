"""The schema of the report, which `--json` prints and report.json holds. Both omit a field that does not apply."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from .estimates import Estimate

Loss = Literal["negligible", "noticeable", "serious", "unknown"]  # the grades of a loss of quality
# What a loss is measured in. "answers" weighs each change by how sure float was, and "changes" counts each in full.
Measure = Literal[
    "labels", "answers", "changes", "kl", "characters", "cosine", "ranking", "outputs", "scores", "order", "extra text"
]
# The reasons why an evaluation may prove little. "noise" means that its inputs were random.
Caveat = Literal["noise", "built-in data", "little data", "close call", "poor labels", "no prompts", "long texts"]
Goal = Literal["fidelity", "speed", "check"]


class Size(BaseModel):
    """The size of the weights' files, of the quantized and of the float model."""

    bytes: int
    float_bytes: int | None = None
    ratio: float | None = None

    @classmethod
    def from_bytes(cls, quantized_bytes: int, float_bytes: int | None) -> "Size":
        ratio = quantized_bytes / float_bytes if float_bytes else None
        return cls(bytes=quantized_bytes, float_bytes=float_bytes, ratio=ratio)


class LayerReport(BaseModel):
    """One layer's bits and relative error. `inspect` adds the fields of its entry in the manifest."""

    model_config = ConfigDict(extra="allow")

    bits: int
    error: float | None


class Runtime(BaseModel):
    """How a model runs on our kernels, on this machine.

    `path` is "fused" (whole blocks in one native call) or "layer-by-layer", and `reason` explains it.
    """

    kernels: str
    path: str
    reason: str


class Outline(BaseModel):
    """A box that the float or the quantized model found on a page. `differs` is set if the other lacks its text."""

    corners: tuple[tuple[float, float], ...]
    text: str
    differs: bool


class Picture(BaseModel):
    """An image of a page, with the boxes of the float model (`reference`) and of the quantized model."""

    jpeg_base64: str
    width: int
    height: int
    reference: list[Outline]
    quantized: list[Outline]


class Example(BaseModel):
    """One input, with the float and the quantized model's outputs. Only report.html shows the `picture`."""

    input: str
    float: str
    quantized: str
    picture: Picture | None = Field(default=None, exclude=True)


class Harm(BaseModel):
    """One measured loss, with the ends of its interval. It is in percent or points, unless it is a KL divergence.

    It is negligible up to `negligible`, and serious above `serious`.
    """

    measure: Measure
    value: float
    low: float
    high: float
    negligible: float
    serious: float

    def grade(self, value: float | None = None) -> Loss:
        """Returns the grade of the measured value, or of another."""
        value = round(self.value if value is None else value, 9)  # 1 - 0.98 is a little over 2%
        if value <= self.negligible:
            return "negligible"
        return "noticeable" if value <= self.serious else "serious"


class Fidelity(BaseModel):
    """How close the quantized model stays to float.

    Attributes:
        redacted_data: The name of the data without its path, if the data is the user's. The report in a quantized
            folder has this name in place of `data`.
        predictions: How many predictions, such as next tokens, were compared.
        kl: The mean KL(float ‖ quantized), in nats.
        agreement: How well the outputs match the float model's outputs, from 0 to 1, by the task's measure.
        edit_distance: The share of a text's characters that differ from the float model's text.
        equal_outputs: The share of the generated texts that equal the float model's text.
        f1_agreement: The F1, with what the float model finds as the truth.
        findings: How many spans, entities or labels a model finds in all the data: the mean of the two models.
        harms: The losses that are graded. The first needs no labels, and gives way to any of the measure "labels".
        drop: The loss that `--max-drop` bounds, in `drop_unit`.
    """

    data: str | None = None
    redacted_data: str | None = Field(default=None, exclude=True)
    task: str
    samples: int
    predictions: int | None = None
    kl: float | None = None
    agreement: float | None = None
    edit_distance: float | None = None
    relative_error: float | None = None
    float_perplexity: float | None = None
    perplexity: float | None = None
    float_accuracy: float | None = None
    accuracy: float | None = None
    equal_outputs: float | None = None
    f1_agreement: float | None = None
    findings: int | None = None
    float_f1: float | None = None
    f1: float | None = None
    cosine: float | None = None
    top5_overlap: float | None = None
    rank_correlation: float | None = None
    harms: list[Harm] = []
    drop: float
    drop_unit: str
    examples: list[Example]


class Speed(BaseModel):
    """The speeds of the quantized and the float model.

    `baseline` names the way of running the float model that `speedup` is measured against. If several ways were timed,
    `baselines` has the samples per second of each.

    What was timed is a prompt of `prompt_tokens`, or else samples of `sample_tokens` on average, or else inputs such as
    the first sample, whose shape is `sample_shape`.

    `spread` has the slow and the fast end of the result's tokens or samples per second, and `speedup_spread` those of
    `speedup`. A result that was timed alone has no figure of the float model.
    """

    threads: int
    baseline: str | None = None
    batch_size: int | None = None
    prompt_tokens: int | None = None
    sample_tokens: int | None = None
    sample_shape: list[int] | None = None
    prompt_tokens_per_second: float | None = None
    tokens_per_second: float | None = None
    samples_per_second: float | None = None
    float_prompt_tokens_per_second: float | None = None
    float_tokens_per_second: float | None = None
    float_samples_per_second: float | None = None
    spread: tuple[float, float] | None = None
    speedup: float | None = None
    speedup_spread: tuple[float, float] | None = None
    baselines: dict[str, float] = {}

    @classmethod
    def of_samples(cls, threads: int, rate: Estimate) -> "Speed":
        return cls(threads=threads, batch_size=1, samples_per_second=rate.value, spread=(rate.low, rate.high))

    def compare_with(self, baseline: str, float_speed: "Speed") -> "Speed":
        """Returns this speed together with the float model's, which was measured on the same work."""
        rate, float_rate = (each.tokens_per_second or each.samples_per_second for each in (self, float_speed))
        assert rate and float_rate and self.spread and float_speed.spread
        figures = {
            "baseline": baseline,
            "float_prompt_tokens_per_second": float_speed.prompt_tokens_per_second,
            "float_tokens_per_second": float_speed.tokens_per_second,
            "float_samples_per_second": float_speed.samples_per_second,
            "speedup": rate / float_rate,
            "speedup_spread": (self.spread[0] / float_speed.spread[1], self.spread[1] / float_speed.spread[0]),
        }
        return self.model_copy(update=figures)


class Candidate(BaseModel):
    """One model that a search has measured. `loss` is in `Budget.unit`, and `layers` counts the layers of each kind."""

    layers: dict[str, int]
    bytes: int
    loss: float
    passes: bool
    is_chosen: bool = False


class Budget(BaseModel):
    """Whether the user's limit on the loss (`max_drop`) or on the size (`max_size`) was met.

    `raised` names the layers that got more bits or stayed in float. For a dynamic-graph model it maps each to its new
    format. The `candidates` were held to a `limit`, in `unit`.
    """

    max_drop: float | None
    max_size: int | None
    met: bool
    raised: dict[str, str] | list[str]
    drop: float | None
    limit: float | None = None
    unit: str | None = None
    candidates: list[Candidate] = []


class TrainingSummary(BaseModel):
    """What quantization-aware training did. `loss` names the loss function, and `last_loss` is its last value.

    The result is the model as it was after `kept_step` steps, which has the least of the `held_out_losses`.
    """

    steps: int
    samples: int
    loss: str
    last_loss: float
    held_out_samples: int | None = None
    held_out_losses: dict[int, float] = {}
    kept_step: int | None = None


class Verdict(BaseModel):
    """The grade of a quantized model's loss of quality. `doubts` say why the evaluation behind it proves little.

    Attributes:
        next_command: The command that we suggest running next.
        goal: What that command is for: less loss, more speed or a better evaluation.
        harm: The figure that decided the grade.
        samples_needed: How many samples would lift the doubt "little data" or "close call", if any number would.
        stage: If a pipeline is graded by one of its models, the name of that model.
    """

    loss: Loss
    doubts: list[Caveat] = []
    next_command: str | None = None
    goal: Goal | None = None
    harm: Harm | None = None
    samples_needed: int | None = None
    stage: str | None = None

    @property
    def only_seems_negligible(self) -> bool:
        return self.loss == "negligible" and any(doubt != "built-in data" for doubt in self.doubts)


class Report(BaseModel):
    """All that is reported about a quantized model.

    `layers` and `kv_cache` count the layers of each kind. `stages` has a report for each model of a PaddleX pipeline.
    `private_notes` name the user's files, and `samples_page` is the path of a page that shows the user's samples, so
    the quantized folder holds neither. `export` is the report of what `--export-to` has written.
    """

    verdict: Verdict | None = None
    source: str | None
    recipe: dict[str, Any]
    calibration: dict[str, Any] | None
    engine: str | None = None
    layers: dict[str, int]
    per_layer: dict[str, LayerReport]
    float_layers: dict[str, str]
    kv_cache: dict[str, int] | None = None
    size: Size
    notes: list[str]
    private_notes: list[str] = Field(default=[], exclude=True)
    stages: dict[str, "Report"] = {}
    format_version: int | None = None
    runtime: Runtime | None = None
    fidelity: Fidelity | None = None
    speed: Speed | None = None
    budget: Budget | None = None
    training: TrainingSummary | None = None
    work_dir: str | None = None
    samples_page: str | None = None
    export: "ExportReport | None" = None

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)


class ExportReport(Report):
    """The report of an export. Its `fidelity` compares the export with the quantized model, and not with float.

    A plugin's exporter may add any keys.

    Attributes:
        bytes: The size of the weights' files.
        warnings: Those of the `notes` that say where the export will not work.
        speedup: How many times as fast the export is as the same graph in float.
    """

    model_config = ConfigDict(extra="allow")

    format: str
    bytes: int | None = None
    warnings: list[str]
    speedup: float | None = None


def count_widths(bits: Iterable[int], float_layers: int) -> dict[str, int]:
    """Returns how many layers have each width."""
    counts = {f"int{width}": count for width, count in sorted(Counter(bits).items())}
    return counts | ({"float32": float_layers} if float_layers else {})
