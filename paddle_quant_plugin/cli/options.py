"""The options that several commands share. Each is declared once, for the flags and for recipe files alike."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_origin

from annotated_types import Ge, Gt, Le
from typer import Argument, Option

Quantized = Annotated[str, Argument(metavar="MODEL", help="A quantized folder or hub id.")]
SeveralQuantized = Annotated[list[str], Argument(metavar="MODEL...", help="Quantized folders or hub ids.")]
Device = Annotated[str, Option(show_default=False, help="auto (default), cpu, gpu, gpu:1, npu, xpu and the like.")]
Threads = Annotated[
    int | None, Gt(0), Le(1024), Option(min=1, max=1024, help="Default: the cores that this process may use.")
]
Seed = Annotated[int | None, Option(min=0, help="For whatever is random. Default: 0.")]
Source = Annotated[
    str, Option(show_default=False, help="Where a hub id lives: auto, huggingface, bos, aistudio or modelscope.")
]
Json = Annotated[bool, Option("--json", help="Print only the report, as JSON.")]
Eval = Annotated[str | None, Option("--eval", help="Held-out data to check on. Default: built-in text or pages.")]
TextColumn = Annotated[list[str] | None, Option(help="The data's text column; twice for a pair.")]
Encoding = Annotated[str | None, Option(help="Of the data's text files, such as gbk. Default: detected.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result in the work-dir.")]
RecipeFile = Annotated[Path | None, Option(help="A YAML file with any of these options.")]


class EvaluationFlags:
    """The flags for the recipe's evaluation data. `Recipe` has their defaults, and checks their values."""

    eval: Eval
    eval_samples: Annotated[int, Option(help="Default: 8,192 tokens for a language model, else up to 2,000 rows.")]
    eval_seqlen: Annotated[int, Option(help="Tokens in an evaluation sample. Default: 512.")]
    text_column: TextColumn
    label_column: Annotated[str, Option(help="The data's label column.")]
    encoding: Encoding


class RecipeFlags:
    """The other flags for the recipe that `quantize` and `qat` both take."""

    group_size: Annotated[
        int,
        Option("--group-size", "--w-group-size", help="Inputs that share a scale: a multiple of 16, or -1 for all."),
    ]
    symmetric: Annotated[bool, Option("--symmetric", help="4-bit weights without zero points, which CUDA runs fused.")]
    rotate: Annotated[bool, Option("--rotate", help="Less error at the same size, but it cannot be exported.")]
    include: Annotated[list[str], Option(help="Quantize only layers that match; repeatable.")]
    exclude: Annotated[list[str], Option(help="Leave layers that match in float; repeatable.")]
    static_activations: Annotated[
        bool, Option("--static-activations", help="Calibrate one fixed scale for each layer's input.")
    ]
    max_drop: Annotated[
        str, Option(help="The largest loss to accept: percent of perplexity, or points of the task's own measure.")
    ]
    max_size: Annotated[str, Option(help="The largest weights to accept, such as 105MB.")]
    memory_budget: Annotated[str, Option(help="Activations past this spill to disk. Default: 512MB.")]
    export_to: Annotated[str, Option(help="Also export it in this format, with options that the format takes.")]
    seed: Seed


@dataclass
class RunOptions:
    """The options that say how a command runs, and are no part of the recipe.

    `model` and `w_bits` are not `Annotated`, because the commands declare those two flags themselves.
    """

    model: str | None = None
    w_bits: int | None = None
    work_dir: Annotated[Path | None, Option(help="The output folder. Default: the model's name and the scheme.")] = None
    overwrite: Overwrite = False
    no_verify: Annotated[bool, Option("--no-verify", help="Skip reloading and measuring the result.")] = False
    subfolder: Annotated[str, Option(help="Where the model lies within MODEL.")] = ""
    adapter: Annotated[str | None, Option(help="The folder of a LoRA adapter to merge into MODEL first.")] = None
    device: Device = "auto"
    threads: Threads = None
    source: Source = "auto"
    json: Json = False


@dataclass
class TrainingOptions:
    """The options of `qat` alone. `Option` bounds a value given as a flag; `Ge`, `Gt` and `Le` one in a recipe file."""

    train: Annotated[
        str | None, Option("--train", "--data", help="The training data. Default: --calib, or built-in text.")
    ] = None
    train_samples: Annotated[
        int | None, Ge(1), Le(1 << 20), Option(min=1, max=1 << 20, help="Default: up to 100,000.")
    ] = None
    epochs: Annotated[int, Ge(1), Le(10_000), Option(min=1, max=10_000, help="Default: 1.")] = 1
    steps: Annotated[
        int | None, Ge(1), Le(10**7), Option("--steps", "--max-steps", min=1, max=10**7, help="Instead of epochs.")
    ] = None
    batch_size: Annotated[
        int | None,
        Gt(0),
        Option(min=1, help="Samples in a step, over all ranks. Default: 16. In a language model, 512 tokens' worth."),
    ] = None
    learning_rate: Annotated[
        float, Ge(0), Option("--learning-rate", "--lr", min=0, help="Its peak. Default: 2e-5.")
    ] = 2e-5
    distill: Annotated[bool, Option(help="Learn from the float model (default), or from the labels.")] = True
    save_steps: Annotated[int, Gt(0), Option(min=1, help="Steps between checkpoints. Default: 50.")] = 50


def add_flags(*groups: type) -> Callable[[Callable], Callable]:
    """Returns a decorator that replaces `**flags` in a command's signature with the groups' `Annotated` fields.

    Typer makes a flag of each. Such a flag is None unless it is given, so that a recipe file's value can apply.
    """

    def decorate(command: Any) -> Callable:
        *parameters, _ = inspect.signature(command).parameters.values()
        for group in groups:
            for name, hint in group.__annotations__.items():
                if get_origin(hint) is Annotated:
                    flag = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
                    parameters.append(flag)
        command.__signature__ = inspect.Signature(parameters)
        return command

    return decorate
