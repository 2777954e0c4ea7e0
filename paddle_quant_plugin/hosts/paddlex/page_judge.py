"""Judges a stage by the lines that the whole pipeline then reads.

A text box that moves by a pixel is another box, and hardly ever another text.
"""

from collections.abc import Callable, Mapping, Sequence

from ...evaluation.fidelity import Reference
from ...evaluation.tasks import Answer
from ...graphs.runtimes import Runtime
from ...workflows.static.runner import Judge
from ...workflows.static.samples import GraphSample
from .pipeline_config import StagePath
from .recording import FloatPipeline


class PageJudge(Judge):
    """It judges by `pages`, in place of the stage's own samples. The stages that are `finished` run quantized too.

    So all their errors count.
    """

    def __init__(
        self,
        pipeline: FloatPipeline,
        stage: StagePath,
        finished: Mapping[StagePath, Runtime],
        pages: Sequence[GraphSample],
    ) -> None:
        self._pages = pages
        self._pipeline = pipeline
        self._stage = stage
        self._finished = finished

    def answer(self, runtime: Runtime, sample: GraphSample) -> Answer:
        with self._pipeline.running_on({**self._finished, self._stage: runtime}):
            answer = self._pipeline.answer(sample)
        assert answer
        return answer

    def reference(self, samples: Sequence[GraphSample], open_float: Callable[[], Runtime]) -> Reference[GraphSample]:
        return Reference(self._pages, self._float_answer)

    def _float_answer(self, page: GraphSample) -> Answer:
        answer = self._pipeline.float_answer(page)
        assert answer
        return answer
