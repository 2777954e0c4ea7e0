"""Options that several verbs share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Quantized = Annotated[str, Argument(metavar="MODEL", help="A quantized folder or hub id.")]
Device = Annotated[str | None, Option(help="auto (default), cpu, gpu, gpu:1, npu, xpu and the like.")]
Threads = Annotated[int | None, Option(min=1, max=1024, help="Default: the cores that this process may use.")]
Seed = Annotated[int | None, Option(min=0, help="For whatever is random. Default: 0.")]
Hub = Annotated[
    str | None, Option("--source", help="Where a hub id lives: auto, huggingface, bos, aistudio or modelscope.")
]
Json = Annotated[bool, Option("--json", help="Print only the report, as JSON.")]
Eval = Annotated[str | None, Option("--eval", help="Held-out data to check on. Default: a short built-in text.")]
EvalSamples = Annotated[int | None, Option(help="Default: 8,192 tokens for a language model, else up to 2,000 rows.")]
EvalSeqlen = Annotated[int | None, Option(help="Tokens in an evaluation sample. Default: 512.")]
TextColumn = Annotated[list[str] | None, Option(help="The data's text column; twice for a pair.")]
LabelColumn = Annotated[str | None, Option(help="The data's label column.")]
Encoding = Annotated[str | None, Option(help="Of the data's text files, such as gbk. Default: detected.")]
WorkDir = Annotated[Path | None, Option(help="The output folder. Default: the model's name and the scheme.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result in the work-dir.")]
NoVerify = Annotated[bool, Option("--no-verify", help="Skip reloading and measuring the result.")]
GroupSize = Annotated[
    int | None,
    Option("--group-size", "--w-group-size", help="Inputs under one scale: a multiple of 16, or -1 for all."),
]
Symmetric = Annotated[bool, Option("--symmetric", help="4-bit weights without zero points, which CUDA runs fused.")]
Include = Annotated[list[str] | None, Option(help="Quantize only layers that match; repeatable.")]
Exclude = Annotated[list[str] | None, Option(help="Leave layers that match in float; repeatable.")]
StaticActivations = Annotated[
    bool, Option("--static-activations", help="Calibrate one fixed scale for each layer's input.")
]
RecipeFile = Annotated[Path | None, Option(help="A YAML file with any of these options.")]
Rotate = Annotated[bool, Option("--rotate", help="Less error at the same size, but the result does not export.")]
AdapterFolder = Annotated[str | None, Option(help="The folder of a LoRA adapter to merge into MODEL first.")]
Subfolder = Annotated[str | None, Option(help="Where the model lies within MODEL.")]
