"""Options that several verbs share."""

from typing import Annotated

from typer import Argument, Option

Quantized = Annotated[str, Argument(metavar="MODEL", help="A quantized folder or hub id.")]
Device = Annotated[str | None, Option(help="auto or cpu.")]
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
