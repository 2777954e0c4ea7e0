"""The verb `qat`: calibrate, train, convert, write and prove."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import xxhash

from ...checkpoints.assemble import disassemble
from ...checkpoints.source import open_source
from ...checkpoints.staging import Staging
from ...checkpoints.tokenizer import fetch_built_in, load_tokenizer
from ...datasets.samples import describe
from ...errors import QuantizationError
from ...nn.tensors import fill, move
from ...recipe import Recipe, as_recipe, for_the_record
from .. import commands, data, fidelity
from ..devices import placed
from ..job import random_samples
from ..ranks import Ranks
from ..resources import paddle_threads
from ..routing import Where
from . import loop
from .ptq import trainable_recipe
from .qat import prepare

MOST_SAMPLES = 100_000


def train_to_folder(
    where: Where,
    recipe: Recipe,
    train: tuple[str | None, int | None],
    settings: loop.Training,
    staging: Staging,
    device: str,
    verify: bool,
    log: Callable[[], str],
) -> dict[str, Any] | None:
    """`train` is the data and its count of samples. Returns the report; on every rank but the first, nothing."""
    if where.graph():
        raise QuantizationError("A static model cannot be trained here. Use `quantize`, or prepare_qat on its layer.")
    ranks, recipe, files = Ranks.join(), trainable_recipe(recipe, static=False), where.files()
    with contextlib.ExitStack() as stack:
        if ranks.rank == 0:
            commands.check_target(staging, files)
        source, model = open_source(files), open_source(files).model
        if fidelity.task_of(model) == "features":
            raise QuantizationError(
                f"qat trains classifiers and language models, and this is a {type(model).__name__}."
            )
        if files.built_in:
            fetch_built_in(files, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        tokenizer, fingerprint = load_tokenizer(files), source.fingerprint()
        held_out = (
            data.evaluation_samples(model, tokenizer, recipe) if tokenizer or recipe.eval else random_samples(model, 0)
        )
        fidelity.label_ids(model, held_out)
        reading = as_recipe(recipe, calib=train[0], calib_samples=train[1] or MOST_SAMPLES)
        samples = data.calibration_samples(model, tokenizer, reading, [])[0]
        if not settings.distill:
            loop.check_labels(model, samples)
        if ranks.rank == 0:
            stack.enter_context(staging.opened())
        for name, tensor in model.state_dict().items():
            if name in source.tensors:
                fill(tensor, source.read(name))
        teacher = copy.deepcopy(model) if settings.distill else None
        state = prepare(
            model, as_recipe(recipe, calib=recipe.calib or train[0] or data.BUILT_IN / "calibration.txt"), tokenizer
        )
        facts: list[Any] = [
            fingerprint,
            for_the_record(recipe),
            describe(samples),
            [str(each.label) for each in samples],
        ]
        facts += [asdict(settings) | {"learning_rate": None, "save_steps": None}, state.manifest.calibration]
        identity = xxhash.xxh3_128(json.dumps(facts).encode()).hexdigest()
        if identity != ranks.broadcast(identity):
            raise QuantizationError(
                f"Rank {ranks.rank} has another model, recipe or data. Give every machine the same."
            )
        for each in filter(None, (model, teacher)):
            move(each, device)
        with paddle_threads(), placed(device):
            trainer = loop.Trainer(model, teacher, ranks, staging.resume / "training.safetensors")
            summary = trainer.run(samples, settings, recipe.seed, identity)
        if ranks.rank:
            return None
        del trainer, teacher
        move(model, "cpu")
        manifest = state.manifest
        manifest.source, manifest.errors = {"name": files.name, "fingerprint": fingerprint}, {}
        manifest.recipe |= {"algorithm": f"{manifest.recipe['algorithm']}, then QAT"}
        result = commands.Result(manifest, disassemble(state.convert(), manifest), {"training": summary})
        del state, model
        return commands.publish(where, source, result, staging, held_out if verify else None, recipe, log)
