"""The report: what `--json` prints and report.json holds. A field that does not apply is left out there."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field


class Size(BaseModel):
    """Of the weights' files."""

    bytes: int
    float_bytes: int | None = None
    ratio: float | None = None

    @classmethod
    def of(cls, quantized_bytes: int, float_bytes: int | None) -> "Size":
        ratio = quantized_bytes / float_bytes if float_bytes else None
        return cls(bytes=quantized_bytes, float_bytes=float_bytes, ratio=ratio)


class LayerReport(BaseModel):
    """`inspect` adds the fields of the layer's entry in the manifest."""

    model_config = ConfigDict(extra="allow")

    bits: int
    error: float | None


class Runtime(BaseModel):
    """How a dynamic model runs on this machine. `path` is "fused" or "layer-by-layer"."""

    kernels: str
    path: str
    reason: str


class Outline(BaseModel):
    """`differs` if the other model did not find its text."""

    corners: tuple[tuple[float, float], ...]
    text: str
    differs: bool


class Picture(BaseModel):
    """A page with the boxes of both models."""

    jpeg_base64: str
    width: int
    height: int
    exact: list[Outline]
    rounded: list[Outline]


class Example(BaseModel):
    """Only report.html has the `picture`."""

    input: str
    float: str
    quantized: str
    picture: Picture | None = Field(default=None, exclude=True)


class Fidelity(BaseModel):
    """`drop` is what `--max-drop` bounds, in `drop_unit`. `kl` is the mean KL(float ‖ quantized), in nats.

    `edit_distance` is the share of a generated text's characters that differ from float's, and `equal_outputs` the
    share of the generated texts that do not. `f1_agreement` is the F1 with the float model's findings as the truth,
    and `findings` is how many spans, entities or labels the two models find, on average. If the data is the user's,
    `stored_data` describes it without its path.
    """

    data: str | None = None
    stored_data: str | None = Field(default=None, exclude=True)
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
    """`speedup` is over the `baseline`. Where there are several, `baselines` has the samples a second of each.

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
    def of_samples(cls, threads: int, baseline: str, rate: float, float_rate: float) -> "Speed":
        return cls(
            threads=threads,
            baseline=baseline,
            batch_size=1,
            samples_per_second=rate,
            float_samples_per_second=float_rate,
            speedup=rate / float_rate,
        )


class Budget(BaseModel):
    """`raised` names the layers that were promoted. For a dynamic model, it also says to what."""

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
Doubt = Literal["noise", "built-in data", "little data", "no prompts", "long texts"]
Aim = Literal["fidelity", "speed", "check"]


class Gauge(NamedTuple):
    """A figure, which is negligible up to one limit and serious past the other."""

    measure: Literal["kl", "labels", "answers", "characters"]
    value: float
    negligible: float
    serious: float


class Verdict(BaseModel):
    """`doubts` say why the check proves little. The other fields only serve to put it into words.

    Attributes:
        aim: What the next command is for.
        gauge: The figure that decided.
        stage: The stage of a pipeline whose grade it is.
    """

    loss: Loss
    doubts: list[Doubt] = []
    next_command: str | None = None
    aim: Aim | None = Field(default=None, exclude=True)
    gauge: Gauge | None = Field(default=None, exclude=True)
    enough_samples: int | None = Field(default=None, exclude=True)
    stage: str | None = Field(default=None, exclude=True)

    @property
    def only_seems_negligible(self) -> bool:
        return self.loss == "negligible" and bool(self.doubts)


class Report(BaseModel):
    """`layers` and `kv_cache` count the layers of each kind. `stages` are the models of a pipeline.

    `private_notes` name the user's files, and `samples_page` shows the user's samples. No result's folder holds them.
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
