"""The verbs that work with a finished result, and `doctor`.

Each verb imports what it needs as it runs, which keeps `--help` quick. Paddle is imported inside the session, whose log
takes its messages.
"""

import math
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from ..errors import QuantizationError
from . import options

if TYPE_CHECKING:
    from ..host import Location

_EXPORT_CHECK_TOKENS = 128  # in each sample that an export is checked on
_PROBLEMS_FOUND = 2


def _location(model: str, hub: str | None) -> "Location":
    from ..host import Location

    return Location(model, hub=hub or "auto")


def eval(
    context: Context,
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Quantized folders or hub ids.")],
    eval: options.Eval = None,
    reference: Annotated[str | None, Option(help="The float model, if it is no longer where it was.")] = None,
    adapter: Annotated[str | None, Option(help="Its LoRA adapter, if that is no longer where it was.")] = None,
    eval_samples: options.EvalSamples = None,
    eval_seqlen: options.EvalSeqlen = None,
    text_column: options.TextColumn = None,
    label_column: options.LabelColumn = None,
    encoding: options.Encoding = None,
    device: options.Device = None,
    threads: options.Threads = None,
    seed: options.Seed = None,
    source: options.Hub = None,
    json: options.Json = False,
) -> None:
    """Measure size, speed and fidelity against float. Several results go in one table."""
    from ..recipe import Recipe, as_recipe
    from .printing import print_report, print_table
    from .session import session

    given = {name: value for name, value in context.params.items() if value is not None}
    recipe = as_recipe({name: value for name, value in given.items() if name in Recipe.model_fields})
    with session(context.obj, threads) as current:
        from ..workflows.verbs import evaluate

        reports = {
            model: evaluate(_location(model, source), reference, recipe, device or "auto", adapter) for model in models
        }
        if len(models) == 1:
            print_report(reports[models[0]], json, current.out)
        else:
            print_table(reports, json, current.out)


def export(
    context: Context,
    model: options.Quantized,
    format: Annotated[str, Option(help="paddle, onnx, compressed-tensors, awq or paddlenlp.")] = "paddle",
    work_dir: Annotated[
        Path | None, Option(help="The output folder. Default: the model's name and the format.")
    ] = None,
    overwrite: options.Overwrite = False,
    eval: options.Eval = None,
    text_column: options.TextColumn = None,
    encoding: options.Encoding = None,
    threads: options.Threads = None,
    source: options.Hub = None,
    json: options.Json = False,
) -> None:
    """Write a quantized model in another format, and check the result."""
    from ..recipe import Recipe
    from .printing import print_export
    from .session import session

    model_name = Path(model).absolute().name
    target = work_dir or Path(f"{model_name}-{format}")
    recipe = Recipe(eval=eval, text_column=text_column, encoding=encoding, eval_seqlen=_EXPORT_CHECK_TOKENS)
    with session(context.obj, threads) as current:
        from ..runtime.staging import Staging
        from ..workflows.export import export_to_folder

        staging = Staging(target, overwrite)
        report = export_to_folder(_location(model, source), staging, format, recipe=recipe)
        print_export(report, json, current.out)


def generate(
    context: Context,
    model: options.Quantized,
    text: Annotated[str | None, Argument(metavar="PROMPT", help="What to answer or continue.")] = None,
    prompt: Annotated[str | None, Option(help="The prompt, as an option.")] = None,
    system: Annotated[str | None, Option(help="The system message of the chat.")] = None,
    max_new_tokens: Annotated[int, Option(min=1)] = 128,
    temperature: Annotated[float, Option(min=0, help="0 is greedy. With --top-p, the default is 1.")] = 0.0,
    top_p: Annotated[
        float | None, Option(min=0, max=1, help="Sample from the likeliest tokens that add up to this probability.")
    ] = None,
    chat: Annotated[bool, Option(help="Use the model's chat template, if it has one.")] = True,
    device: options.Device = None,
    threads: options.Threads = None,
    seed: options.Seed = None,
    source: options.Hub = None,
    json: options.Json = False,
) -> None:
    """Generate text with a quantized model. Without a prompt, hold a conversation: a turn a line, until Ctrl-D."""
    from .conversation import typed_turns
    from .session import session

    given = [each for each in (text, prompt) if each is not None]
    if len(given) > 1:
        raise QuantizationError("Give one prompt, after the model or with --prompt.")
    if not math.isfinite(temperature):
        raise QuantizationError(f"--temperature takes a finite number, not {temperature}.")
    if top_p is not None and context.get_parameter_source("temperature").name == "DEFAULT":  # type: ignore[union-attr]
        temperature = 1.0
    prompts = given or typed_turns()
    with session(context.obj, threads) as current:
        from ..workflows.dynamic.chat import ChatRequest
        from ..workflows.verbs import generate_text

        def write(piece: str) -> None:
            if not json:
                print(piece, end="", file=current.out, flush=True)

        request = ChatRequest(prompts, system, max_new_tokens, temperature, top_p, chat, seed or 0)
        for generated in generate_text(_location(model, source), request, device or "auto", write):
            ending = dumps(asdict(generated)) if json else ""  # of the line that `write` has filled
            print(ending, file=current.out, flush=True)


def inspect(
    context: Context,
    model: options.Quantized,
    layers: Annotated[bool, Option("--layers", help="List every layer.")] = False,
    source: options.Hub = None,
    json: options.Json = False,
) -> None:
    """Show what a quantized model holds, and which path it runs on."""
    from .printing import print_layers, print_report
    from .session import session

    with session(context.obj) as current:
        from ..workflows.verbs import inspect_result

        report = inspect_result(_location(model, source))
        print_report(report, json, current.out)
        if layers and not json:
            print_layers(report, current.out)


def doctor(json: options.Json = False) -> None:
    """Check the installation: the hosts, the start-up hook, the kernels and the plugins."""
    from .doctor import examine, print_examination

    examination = examine()
    print_examination(examination, json)
    raise Exit(_PROBLEMS_FOUND if examination.problems else 0)
