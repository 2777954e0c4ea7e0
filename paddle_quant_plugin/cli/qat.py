"""The verb `qat`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from . import options


def qat(
    context: Context,
    model: Annotated[str, Argument(metavar="MODEL", help="A float classifier or causal language model.")],
    train: Annotated[
        str | None, Option("--train", "--data", help="The training data. Default: --calib, or built-in text.")
    ] = None,
    scheme: Annotated[str | None, Option(help="w8a8 (default), w8a16 or w4a16.")] = None,
    algorithm: Annotated[str | None, Option(help="What training starts from. Default: auto.")] = None,
    work_dir: options.WorkDir = None,
    overwrite: options.Overwrite = False,
    train_samples: Annotated[int | None, Option(min=1, max=1 << 20, help="Default: up to 100,000.")] = None,
    epochs: Annotated[int | None, Option(min=1, max=10_000, help="Default: 1.")] = None,
    steps: Annotated[int | None, Option("--steps", "--max-steps", min=1, max=10**7, help="Instead of epochs.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Samples in a step, over all ranks. Default: 16.")] = None,
    learning_rate: Annotated[
        float | None, Option("--learning-rate", "--lr", min=0, help="Its peak. Default: 2e-5.")
    ] = None,
    distill: Annotated[bool | None, Option(help="Learn from the float model (default), or from the labels.")] = None,
    save_steps: Annotated[int | None, Option(min=1, help="Steps between checkpoints. Default: 50.")] = None,
    calib: Annotated[str | None, Option(help="The data of the calibrated start. Default: --train.")] = None,
    calib_samples: Annotated[int | None, Option(help="Default: as many as hold 16,384 tokens.")] = None,
    calib_seqlen: Annotated[
        int | None, Option("--seqlen", "--calib-seqlen", help="The most tokens in a sample. Default: 128.")
    ] = None,
    eval: options.Eval = None,
    eval_samples: options.EvalSamples = None,
    eval_seqlen: options.EvalSeqlen = None,
    text_column: options.TextColumn = None,
    label_column: options.LabelColumn = None,
    encoding: options.Encoding = None,
    no_verify: options.NoVerify = False,
    group_size: options.GroupSize = None,
    symmetric: options.Symmetric = False,
    rotate: options.Rotate = False,
    include: options.Include = None,
    exclude: options.Exclude = None,
    static_activations: options.StaticActivations = False,
    recipe: options.RecipeFile = None,
    subfolder: options.Subfolder = None,
    adapter: options.AdapterFolder = None,
    device: options.Device = None,
    threads: options.Threads = None,
    seed: options.Seed = None,
    source: options.Hub = None,
    json: options.Json = False,
) -> None:
    """Train a model with fake quantization, and write it with integer weights."""
    from .printing import print_report, printing_failures
    from .recipe_file import combine_for_training
    from .session import session

    choices, training = combine_for_training(recipe, context.params)
    chosen = choices.recipe
    run = choices.run
    model_name = Path(model).absolute().name
    target = run.work_dir or Path(f"{model_name}-{chosen.scheme}-qat")
    with session(context.obj, run.threads) as current, printing_failures(run.as_json, current.out):
        from ..workflows.qat.loop import Training
        from ..workflows.train import TrainingData, train_to_folder

        data = TrainingData(training.train or chosen.calib, training.train_samples)
        settings = Training(**training.model_dump(exclude={"train", "train_samples"}))
        job = choices.job(target, current.log)
        report = train_to_folder(run.location(model), chosen, job, data, settings)
        if report is not None:  # only the first rank has one
            print_report(report, run.as_json, current.out)
