"""The subcommands, as Typer functions. Their docstrings are their help.

Each imports what it needs as it runs, which keeps `--help` quick. Paddle is imported inside `open_session`, which
silences Paddle's messages.
"""

import math
from dataclasses import asdict
from functools import partial
from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from ..errors import QuantizationError
from ..plugin_api import Location
from . import options
from .session import open_session, read_turns

_PROBLEMS_FOUND = 2  # the exit status of `doctor`


@options.add_flags(options.RunOptions, options.EvaluationFlags, options.RecipeFlags)
def quantize(
    context: Context,
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="A folder, weights file, PaddleNLP or PaddleX name, hub id or pipeline config."),
    ] = None,
    scheme: Annotated[
        str | None, Option(help="w8a8 (default), auto, w8a16, w4a16, w16, kvint8, or a weight scheme +kvint8.")
    ] = None,
    algorithm: Annotated[
        str | None, Option(help="auto (default), rtn, awq, gptq, smoothquant, or a chain such as awq+gptq.")
    ] = None,
    calib: Annotated[
        str | None, Option("--calib", "--calib-dataset", help="Texts, images or an .npz file. Default: built-in text.")
    ] = None,
    calib_samples: Annotated[int | None, Option(help="Default: as many as hold 16,384 tokens, or 64 images.")] = None,
    calib_seqlen: Annotated[int | None, Option(help="Tokens in a calibration sample. Default: 512.")] = None,
    w_bits: Annotated[int | None, Option(help="4 for w4a16, 8 for w8a16.")] = None,
    static_kv: Annotated[
        bool | None, Option("--static-kv", help="Calibrate fixed scales for the int8 KV cache.")
    ] = None,
    observer: Annotated[
        str | None, Option(help="For static scales: mse (default), abs_max, moving_average, percentile or kl.")
    ] = None,
    recipe: options.RecipeFile = None,
    **flags: object,
) -> None:
    """Make a model smaller and faster, and prove it."""
    from .printing import print_report, printing_failures
    from .recipe_file import merge_options

    choices = merge_options(recipe, context.params)
    run = choices.run
    if not run.model:
        raise QuantizationError("No model was given. Name a folder, a weights file, a PaddleNLP name or a hub id.")
    model_name = Path(run.model).absolute().name.removesuffix(".yaml")
    target = run.work_dir or Path(f"{model_name}-{choices.recipe.scheme}")
    with open_session(context.obj, run.threads) as session, printing_failures(run.json, session.out):
        from ..workflows.commands import quantize_to_folder

        report = quantize_to_folder(choices.location(), choices.recipe, choices.job(target, session.log))
        if report is None:  # in a distributed job, only rank 0 has a report
            return
        if not report.stages:  # a PaddleX pipeline's report already names the path of its config
            report.work_dir = str(target)
        print_report(report, run.json, session.out)


@options.add_flags(options.TrainingOptions, options.RunOptions, options.EvaluationFlags, options.RecipeFlags)
def qat(
    context: Context,
    model: Annotated[str, Argument(metavar="MODEL", help="A float classifier or causal language model.")],
    scheme: Annotated[str | None, Option(help="w8a8 (default), auto, w8a16 or w4a16.")] = None,
    algorithm: Annotated[str | None, Option(help="What training starts from. Default: auto.")] = None,
    calib: Annotated[str | None, Option(help="The data of the calibrated start. Default: --train.")] = None,
    calib_samples: Annotated[int | None, Option(help="Default: as many as hold 262,144 tokens.")] = None,
    calib_seqlen: Annotated[
        int | None, Option("--seqlen", "--calib-seqlen", help="The most tokens in a sample. Default: 512.")
    ] = None,
    recipe: options.RecipeFile = None,
    **flags: object,
) -> None:
    """Quantize a model on much more data, and then train its scales."""
    from .printing import print_report, printing_failures
    from .recipe_file import merge_training_options

    choices, training = merge_training_options(recipe, context.params)
    run = choices.run
    target = run.work_dir or Path(f"{Path(model).absolute().name}-{choices.recipe.scheme}-qat")
    with open_session(context.obj, run.threads) as session, printing_failures(run.json, session.out):
        from ..workflows.commands import quantize_to_folder
        from ..workflows.qat.command import open_for_training
        from ..workflows.qat.loop import TrainingSettings

        opener = partial(open_for_training, TrainingSettings(**training))
        report = quantize_to_folder(choices.location(), choices.recipe, choices.job(target, session.log), opener)
        if report is not None:  # in a distributed job, only rank 0 has a report
            print_report(report, run.json, session.out)


@options.add_flags(options.EvaluationFlags)
def eval(
    context: Context,
    models: options.SeveralQuantized,
    reference: Annotated[str | None, Option(help="The float model, if it is no longer where it was.")] = None,
    adapter: Annotated[str | None, Option(help="Its LoRA adapter, if that is no longer where it was.")] = None,
    speed_only: Annotated[bool, Option("--speed-only", help="Only time it, without the float model.")] = False,
    device: options.Device = "auto",
    threads: options.Threads = None,
    seed: options.Seed = None,
    source: options.Source = "auto",
    json: options.Json = False,
    **flags: object,
) -> None:
    """Measure size, speed and fidelity against float. Several results go in one table."""
    from ..recipe import make_recipe
    from .printing import print_reports

    recipe = make_recipe({name: value for name, value in flags.items() if value is not None}, seed=seed or 0)
    with open_session(context.obj, threads) as session:
        from ..workflows.commands import evaluate, inspect_result

        reports = {
            model: inspect_result(Location(model, hub=source), timed_on=recipe)
            if speed_only
            else evaluate(Location(model, hub=source), reference, recipe, device, adapter)
            for model in models
        }
        print_reports(reports, json, session.out)


def export(
    context: Context,
    model: options.Quantized,
    format: Annotated[
        str, Option(help="paddle, paddle-int8, onnx, gguf, compressed-tensors, awq or paddlenlp.")
    ] = "paddle",
    work_dir: Annotated[
        Path | None, Option(help="The output folder. Default: the model's name and the format.")
    ] = None,
    overwrite: options.Overwrite = False,
    eval: options.Eval = None,
    text_column: options.TextColumn = None,
    encoding: options.Encoding = None,
    threads: options.Threads = None,
    source: options.Source = "auto",
    json: options.Json = False,
) -> None:
    """Write a quantized model in another format, and check the result."""
    from ..recipe import Recipe
    from .printing import print_export

    target = work_dir or Path(f"{Path(model).absolute().name}-{format}")
    recipe = Recipe(eval=eval, text_column=text_column, encoding=encoding)
    with open_session(context.obj, threads) as session:
        from ..workflows.export import export_to_folder

        report = export_to_folder(Location(model, hub=source), target, overwrite, format, recipe=recipe)
        print_export(report, json, session.out)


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
    device: options.Device = "auto",
    threads: options.Threads = None,
    seed: options.Seed = None,
    source: options.Source = "auto",
    json: options.Json = False,
) -> None:
    """Generate text with a quantized model. Without a prompt, hold a conversation: a turn a line, until Ctrl-D."""
    given = [each for each in (text, prompt) if each is not None]
    if len(given) > 1:
        raise QuantizationError("Give one prompt, after the model or with --prompt.")
    if not math.isfinite(temperature):
        raise QuantizationError(f"--temperature takes a finite number, not {temperature}.")
    if top_p is not None and context.get_parameter_source("temperature").name == "DEFAULT":  # type: ignore[union-attr]
        temperature = 1.0
    prompts = given or read_turns()
    with open_session(context.obj, threads) as session:
        from ..workflows.commands import generate_text
        from ..workflows.dynamic.chat import ChatRequest

        def write(piece: str) -> None:
            if not json:
                print(piece, end="", file=session.out, flush=True)

        request = ChatRequest(prompts, system, max_new_tokens, temperature, top_p, chat, seed or 0)
        for generated in generate_text(Location(model, hub=source), request, device, write):
            # Without --json, this only ends the line that `write` has filled.
            print(dumps(asdict(generated)) if json else "", file=session.out, flush=True)


def inspect(
    context: Context,
    models: options.SeveralQuantized,
    layers: Annotated[bool, Option("--layers", help="List every layer.")] = False,
    source: options.Source = "auto",
    json: options.Json = False,
) -> None:
    """Show what a quantized model holds, and which path it runs on. Several results go in one table."""
    from .printing import print_layers, print_reports

    with open_session(context.obj) as session:
        from ..workflows.commands import inspect_result

        reports = {model: inspect_result(Location(model, hub=source)) for model in models}
        print_reports(reports, json, session.out)
        for report in reports.values() if layers and not json else ():
            print_layers(report, session.out)


def doctor(json: options.Json = False) -> None:
    """Check the installation: the hosts, the start-up hook, the kernels and the plugins."""
    from .doctor import check_installation

    raise Exit(0 if check_installation(json) else _PROBLEMS_FOUND)
