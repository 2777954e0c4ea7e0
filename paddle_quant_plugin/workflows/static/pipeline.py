"""Quantizes every model of a PaddleX pipeline, each on what reaches it, and writes a ready config."""

import contextlib
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from ...checkpoints.documents import read_json, write_json
from ...checkpoints.manifest import FORMAT_VERSION
from ...checkpoints.staging import Staging
from ...errors import BudgetError, QuantizationError
from ...graphs.files import GraphFiles, find_graph
from ...kernels.threads import thread_count
from ...marks import MANIFEST_NAME
from ...recipe import Recipe, as_recipe, for_the_record
from ..results import REPORT_FILES, write_report
from . import cache, fidelity, job, recording, speed
from .attempts import NONSENSE_PAST
from .data import CALIBRATION_SAMPLES, Data, choose, is_arrays, made_up
from .pipeline_config import KEY, Config, plain, recipe_of, walk
from .scoring import metric_of
from .source import Source
from .tasks import Sample

CONFIG_NAME = "pipeline.yaml"
_JUDGED_PER_STAGE = 256


class PipelineJob:
    """A module with a `quantize:` key of its own, false included, is left to that key."""

    def __init__(self, config: Config, recipe: Recipe, verify: bool) -> None:
        self.config, self.recipe, self.verify = plain(config), recipe, verify
        job.is_weight_only(recipe)
        if is_arrays(recipe.calib) or is_arrays(recipe.eval):
            raise QuantizationError("A pipeline calibrates on sample pages. Give images, not an .npz file.")
        self.data = choose(recipe, {}, verify)
        self.pipeline, stages = recording.open_float(self.config)
        own = [path for path, part in walk(self.config) if path and (part.get(KEY) is False or recipe_of(part))]
        self.stages = {x: stage for x, stage in stages.items() if not any(x[: len(each)] == each for each in own)}
        self.files: dict[tuple[str, ...], GraphFiles] = {}
        for path, stage in self.stages.items():
            folder = getattr(stage.predictor, "model_dir", None)
            if not (files := find_graph(Path(folder)) if folder else None):
                raise QuantizationError(
                    f"{'.'.join(path)} is no static model. Give that module a `{KEY}:` of its own, or `{KEY}: false`."
                )
            self.files[path] = files
        if not self.files:
            raise QuantizationError("The pipeline has no module left to quantize. Check its config.")

    def _run_float_models_ourselves(self, sources: dict[tuple[str, ...], Source]) -> None:
        """With this run's threads, and also where PaddleX's default mode fails on a float program."""
        for path, source in sources.items():
            self.stages[path].predictor.runner = speed.Lazy(source.runnable)

    def _stage_data(self, scratch: Path) -> list[Data]:
        stages, data = list(self.stages.values()), self.data
        count = self.recipe.calib_samples or CALIBRATION_SAMPLES
        calibration = recording.record(self.pipeline, stages, data.calibration, scratch / "calibration", count)
        evaluation = recording.record(self.pipeline, stages, data.evaluation, scratch / "evaluation", _JUDGED_PER_STAGE)
        return [
            Data(*pair, f"what reaches it from {data.judged_on}") for pair in zip(calibration, evaluation, strict=True)
        ]

    def _quantize_stages(
        self, output: Path, scratch: Path, log: Callable[[], str], notes: list[str]
    ) -> dict[tuple[str, ...], Any]:
        reports = {}
        sources = {
            path: Source(files, Path(tempfile.mkdtemp(dir=scratch)), self.stages[path].options, is_stage=True)
            for path, files in self.files.items()
        }
        self._run_float_models_ourselves(sources)
        for (path, source), data in zip(sources.items(), self._stage_data(scratch), strict=True):
            recipe, inputs = self.recipe, source.inputs
            if self.data.calibration and not data.calibration:
                notes.append(f"No sample page reached {'.'.join(path)}, so it stays in float.")
                continue
            if not (data.calibration or data.evaluation):
                recipe, data = as_recipe(recipe, calib=None, eval=None), made_up(inputs, recipe.seed)
            (folder := output / _folder_name(path)).mkdir()
            try:
                reports[path] = job.run(source, recipe, data, folder, self.verify and bool(data.evaluation))
            except QuantizationError as error:
                error.args = (f"{'.'.join(path)}: {error}",)
                raise
            write_report(folder, reports[path], log())
        if not reports:
            raise QuantizationError("No sample page reached any model of the pipeline. Give other pages.")
        return reports

    def _ready(self, done: dict[tuple[str, ...], Any], folder: Path) -> Config:
        config = plain(self.config)
        config.pop(KEY, None)
        for path, part in walk(config):
            if path in done:
                part["model_dir"] = str(folder / _folder_name(path))
                if done[path]["engine"] == "onnxruntime":
                    part |= {"engine": "onnxruntime", "engine_config": {}}
                    part.pop("use_hpip", None)
        return config

    def _prove(self, config: Config) -> dict[str, Any]:
        pages, quantized = self.data.evaluation, recording.open_pipeline(config)
        if not metric_of(recording.predict(self.pipeline, pages[0])):
            return {}
        recording.predict(quantized, pages[0])
        seconds, answers = [0.0, 0.0], [dict[str, Any](), dict[str, Any]()]
        for index, pipeline in enumerate((self.pipeline, quantized)):
            for page in pages:
                start = time.perf_counter()
                result = recording.predict(pipeline, page)
                seconds[index] += time.perf_counter() - start
                metric = metric_of(result)
                answers[index][page.key] = metric, metric and metric.answer(result)

        def answerer(index: int) -> Callable[[Sample], Any]:
            return lambda page: answers[index][page.key]

        rates = [len(pages) / each for each in seconds]
        timing = {"float_samples_per_second": rates[0], "samples_per_second": rates[1], "speedup": rates[1] / rates[0]}
        return {
            "fidelity": {"data": self.data.judged_on, **fidelity.measure(pages, answerer(0), answerer(1))},
            "speed": timing | {"baselines": {"the float pipeline": rates[0]}, "threads": thread_count()},
        }

    def write(self, staging: Staging, log: Callable[[], str]) -> dict[str, Any]:
        with staging.opened(), tempfile.TemporaryDirectory() as scratch:
            notes, output = list(self.data.notes), staging.output
            done = self._quantize_stages(output, Path(scratch), log, notes)
            size = {key: sum(each["size"][key] for each in done.values()) for key in ("bytes", "float_bytes")}
            result = {
                "source": self.config.get("pipeline_name"),
                "recipe": next(iter(done.values()))["recipe"],
                "size": size | {"ratio": size["bytes"] / size["float_bytes"]},
                "stages": {".".join(path): each for path, each in done.items()},
                "notes": notes + [f"{'.'.join(path)}: {note}" for path, each in done.items() for note in each["notes"]],
                "work_dir": str(staging.target / CONFIG_NAME),
            }
            if self.data.evaluation:
                result |= self._prove(self._ready(done, output))
                self._judge(result)
            text = yaml.safe_dump(self._ready(done, staging.target), sort_keys=False, allow_unicode=True)
            (output / CONFIG_NAME).write_text(text, "utf-8")
            files = sorted({MANIFEST_NAME, *REPORT_FILES, *(path.name for path in output.iterdir())})
            manifest = {"format_version": FORMAT_VERSION, "recipe": for_the_record(self.recipe), "files": files}
            write_json(output / MANIFEST_NAME, manifest | {"stages": list(map(_folder_name, done))})
            write_report(output, result, log())
            staging.publish()
        return result

    def _judge(self, result: dict[str, Any]) -> None:
        limit = NONSENSE_PAST if self.recipe.max_drop is None else self.recipe.max_drop
        if (figures := result.get("fidelity")) and figures["drop"] > limit:
            raise BudgetError(
                f"The whole pipeline loses {figures['drop']:.2f} {figures['drop_unit']}, and the limit is {limit:g}. "
                f"Give more sample pages, or set `{KEY}: false` on its weakest module.",
                result,
            )


def _folder_name(path: tuple[str, ...]) -> str:
    return ".".join(re.sub(r"[^\w-]", "_", name) for name in path)


def _is_whole(folder: Path) -> bool:
    with contextlib.suppress(QuantizationError, KeyError):
        stages = read_json(folder / MANIFEST_NAME)["stages"]
        return (folder / CONFIG_NAME).is_file() and all(cache.is_whole(folder / name) for name in stages)
    return False


def cached_pipeline(config: Config, recipe: Recipe) -> Config:
    """The ready config."""
    work = PipelineJob(config, recipe, verify=True)
    facts = [
        {**work.config, KEY: None},
        [files.fingerprint() for files in work.files.values()],
        str(cache.cache_folder()),
    ]
    folder = cache.cached(
        facts, recipe, work.data, lambda staging: work.write(staging, f"{KEY}: {recipe!r}".strip), _is_whole
    )
    return yaml.safe_load((folder / CONFIG_NAME).read_text("utf-8"))


def quantize_to_folder(
    config: Config, recipe: Recipe, work_dir: Path, overwrite: bool, verify: bool, log: Callable[[], str]
) -> dict[str, Any]:
    staging = Staging(work_dir, overwrite)
    staging.check([CONFIG_NAME, *REPORT_FILES])
    work = PipelineJob(config, recipe, verify)
    staging.refuse_source(files.program for files in work.files.values())
    staging.check(map(_folder_name, work.files))
    return work.write(staging, log)
