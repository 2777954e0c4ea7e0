"""The report: what `--json` prints and report.json holds. A field that does not apply is left out there."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field


class Size(BaseModel):
    """The size of the weights' files, in the result and in the float model."""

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
    """How a dynamic model runs on this machine. `path` is "fused" or "layer-by-layer"."""

    kernels: str
    path: str
    reason: str


class Outline(BaseModel):
    """A box on a page. It `differs` if the other model did not find its text."""

    corners: tuple[tuple[float, float], ...]
    text: str
    differs: bool


class Picture(BaseModel):
    """A page with the boxes of both models."""

    jpeg_base64: str
    width: int
    height: int
    reference: list[Outline]
    quantized: list[Outline]


class Example(BaseModel):
    """One input with both models' answers. Only report.html shows the `picture`."""

    input: str
    float: str
    quantized: str
    picture: Picture | None = Field(default=None, exclude=True)


class Fidelity(BaseModel):
    """How close the quantized model stays to float.

    Attributes:
        redacted_data: The name of the data without its path, if the data is the user's. A result stores this one.
        kl: The mean KL(float ‖ quantized), in nats.
        edit_distance: The share of a generated text's characters that differ from float's.
        equal_outputs: The share of the generated texts that equal float's.
        f1_agreement: The F1, with the float model's findings as the truth.
        findings: How many spans, entities or labels the two models find, on average.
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
    findings: int | None = Field(default=None, exclude=True)
    float_f1: float | None = None
    f1: float | None = None
    cosine: float | None = None
    top5_overlap: float | None = None
    rank_correlation: float | None = None
    drop: float
    drop_unit: str
    examples: list[Example]


class Speed(BaseModel):
    """The rates of both models. `speedup` is over the `baseline`. If there are several, `baselines` has their rates.

    What was timed is a prompt of `prompt_tokens`, or else samples of `sample_tokens` on average, or else inputs of
    which the first has the `sample_shape`.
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
    speedup: float
    baselines: dict[str, float] = {}

    @classmethod
    def from_sample_rates(cls, threads: int, baseline: str, rate: float, float_rate: float) -> "Speed":
        return cls(
            threads=threads,
            baseline=baseline,
            batch_size=1,
            samples_per_second=rate,
            float_samples_per_second=float_rate,
            speedup=rate / float_rate,
        )


class Budget(BaseModel):
    """The outcome of a budget. `raised` names the promoted layers and, for a dynamic model, their new formats."""

    max_drop: float | None
    max_size: int | None
    met: bool
    raised: dict[str, str] | list[str]
    drop: float | None


class TrainingSummary(BaseModel):
    steps: int
    samples: int
    loss: str
    last_loss: float


Loss = Literal["negligible", "noticeable", "serious", "unknown"]
Caveat = Literal["noise", "built-in data", "little data", "no prompts", "long texts"]
Goal = Literal["fidelity", "speed", "check"]


class GradedMetric(NamedTuple):
    """A figure with its limits: it is negligible up to the one, and serious past the other."""

    measure: Literal["kl", "labels", "answers", "characters"]
    value: float
    negligible: float
    serious: float


class Verdict(BaseModel):
    """The grade of a result's loss. `doubts` say why the check behind it is weak.

    Attributes:
        goal: What the next command is for.
        metric: The figure that decided the grade.
        stage: The stage of a pipeline whose grade it is.
    """

    loss: Loss
    doubts: list[Caveat] = []
    next_command: str | None = None
    goal: Goal | None = Field(default=None, exclude=True)
    metric: GradedMetric | None = Field(default=None, exclude=True)
    enough_samples: int | None = Field(default=None, exclude=True)
    stage: str | None = Field(default=None, exclude=True)

    @property
    def only_seems_negligible(self) -> bool:
        return self.loss == "negligible" and bool(self.doubts)


class Report(BaseModel):
    """All that is reported about a result.

    `layers` and `kv_cache` count the layers of each kind. `stages` are the models of a pipeline. `private_notes` name
    the user's files, and `samples_page` shows the user's samples, so no result's folder holds either.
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

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)


class ExportReport(Report):
    """The report of an export, whose `fidelity` is to the quantized model. A plugin's exporter may add any keys.

    Attributes:
        bytes: The size of the weights' files.
        warnings: Those of the `notes` that say where the export will not work.
        speedup: How much faster it is than the same graph in float.
    """

    model_config = ConfigDict(extra="allow")

    format: str
    bytes: int | None = None
    warnings: list[str]
    speedup: float | None = None
