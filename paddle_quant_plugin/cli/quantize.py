"""The verb `quantize`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from ..errors import QuantizationError
from . import options


def quantize(
    context: Context,
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="A folder, weights file, PaddleNLP or PaddleX name, hub id or pipeline config."),
    ] = None,
    scheme: Annotated[
        str | None, Option(help="w8a8 (default), w8a16, w4a16, w16, kvint8, or a weight scheme +kvint8.")
    ] = None,
    algorithm: Annotated[
        str | None, Option(help="auto (default), rtn, awq, gptq, smoothquant, or a chain such as awq+gptq.")
    ] = None,
    work_dir: options.WorkDir = None,
    overwrite: options.Overwrite = False,
    calib: Annotated[
        str | None, Option("--calib", "--calib-dataset", help="Texts, images or an .npz file. Default: built-in text.")
    ] = None,
    calib_samples: Annotated[int | None, Option(help="Default: as many as hold 16,384 tokens, or 64 images.")] = None,
    calib_seqlen: Annotated[int | None, Option(help="Tokens in a calibration sample. Default: 512.")] = None,
    eval: options.Eval = None,
    eval_samples: options.EvalSamples = None,
    eval_seqlen: options.EvalSeqlen = None,
    text_column: options.TextColumn = None,
    label_column: options.LabelColumn = None,
    encoding: options.Encoding = None,
    max_drop: Annotated[
        str | None,
        Option(help="The largest loss to accept: percent of perplexity, or points of the task's own measure."),
    ] = None,
    max_size: Annotated[str | None, Option(help="The largest weights to accept, such as 105MB.")] = None,
    no_verify: options.NoVerify = False,
    group_size: options.GroupSize = None,
    w_bits: Annotated[int | None, Option(help="4 for w4a16, 8 for w8a16.")] = None,
    symmetric: options.Symmetric = False,
    rotate: options.Rotate = False,
    include: options.Include = None,
    exclude: options.Exclude = None,
    static_activations: options.StaticActivations = False,
    static_kv: Annotated[bool, Option("--static-kv", help="Calibrate fixed scales for the int8 KV cache.")] = False,
    observer: Annotated[
        str | None, Option(help="For static scales: mse (default), abs_max, moving_average, percentile or kl.")
    ] = None,
    memory_budget: Annotated[str | None, Option(help="Activations past this spill to disk. Default: 512MB.")] = None,
    recipe: options.RecipeFile = None,
    subfolder: options.Subfolder = None,
    adapter: options.AdapterFolder = None,
    device: options.Device = None,
    threads: options.Threads = None,
    seed: options.Seed = None,
    source: options.Hub = None,
    json: options.Json = False,
) -> None:
    """Make a model smaller and faster, and prove it."""
    from .printing import print_report, printing_failures
    from .recipe_file import combine
    from .session import session

    choices = combine(recipe, context.params)
    run = choices.run
    if not run.model:
        raise QuantizationError("No model was given. Name a folder, a weights file, a PaddleNLP name or a hub id.")
    model_name = Path(run.model).absolute().name.removesuffix(".yaml")
    target = run.work_dir or Path(f"{model_name}-{choices.recipe.scheme}")
    with session(context.obj, run.threads) as current, printing_failures(run.as_json, current.out):
        from ..workflows.verbs import quantize_to_folder

        job = choices.job(target, current.log)
        report = quantize_to_folder(run.location(run.model), choices.recipe, job)
        if report is None:  # only the first rank has one
            return
        if not report.stages:  # a pipeline's report keeps the path of its config
            report.work_dir = str(target)
        print_report(report, run.as_json, current.out)
