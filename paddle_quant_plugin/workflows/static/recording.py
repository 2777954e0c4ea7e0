"""Runs a float pipeline, and keeps what reaches each of its models."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ...errors import QuantizationError
from ..progress import track
from .pipeline_config import KEY, Config, plain, walk
from .tasks import Sample

ON_CREATED = "_paddle_quant_on_created"  # a module's config may hold a function of its predictor and options


@dataclass
class Stage:
    predictor: Any
    options: Mapping[str, Any]


def open_pipeline(config: Config) -> Any:
    from paddlex import create_pipeline

    try:
        return create_pipeline(config=config, device="cpu")
    except QuantizationError:
        raise
    except Exception as error:  # the host raises plain exceptions
        raise QuantizationError(f"PaddleX cannot build the pipeline: {error!r}. Check its config.") from None


def open_float(config: Config) -> tuple[Any, dict[tuple[str, ...], Stage]]:
    """The pipeline without quantization, and the models that it really uses."""
    copy, stages = plain(config), dict[tuple[str, ...], Stage]()

    def created(path: tuple[str, ...], predictor: Any, options: Mapping[str, Any]) -> None:
        stages[path] = Stage(predictor, options)

    for path, part in walk(copy):
        part.pop(KEY, None)
        if "model_name" in part:
            part[ON_CREATED] = partial(created, path)
    return open_pipeline(copy), stages


def predict(pipeline: Any, page: Sample) -> Any:
    try:
        return next(iter(pipeline.predict(page.load())))
    except Exception as error:  # the host's own processing
        raise QuantizationError(f"The pipeline fails on {page.where}: {error!r}. Check it and the config.") from None


def _restore(path: Path) -> Any:
    return pickle.loads(path.read_bytes())  # our own temporary file


def record(
    pipeline: Any, stages: Sequence[Stage], pages: Sequence[Sample], folder: Path, most: int
) -> list[list[Sample]]:
    """For each stage, a fair draw of up to `most` of its inputs."""
    drawn: list[list[Sample]] = [[] for _ in stages]
    counts, random = [0] * len(stages), np.random.default_rng(0)
    folder.mkdir()

    def apply(index: int, inputs: Any, **options: Any) -> Iterator[Any]:
        for item in inputs if isinstance(inputs, list) else [inputs]:
            counts[index] += 1
            if (place := counts[index] - 1 if counts[index] <= most else int(random.integers(counts[index]))) < most:
                (path := folder / f"{index}-{place}").write_bytes(content := pickle.dumps(item))
                sample = Sample(
                    partial(_restore, path), xxhash.xxh3_128(content).hexdigest(), page.where, None, options
                )
                drawn[index][place : place + 1] = [sample]
        predictor = stages[index].predictor
        return type(predictor).apply(predictor, inputs, **options)

    for index, stage in enumerate(stages):
        stage.predictor.apply = partial(apply, index)
    try:
        for page in track(pages, "Running the float pipeline") if pages else ():
            predict(pipeline, page)
    finally:
        for stage in stages:
            del stage.predictor.apply
    return drawn
