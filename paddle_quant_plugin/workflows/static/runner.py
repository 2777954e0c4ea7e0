"""How a sample becomes a graph's input, and the graph's output an answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ...errors import QuantizationError
from ...evaluation.fidelity import Reference
from ...evaluation.tasks import OUTPUT_ERROR, TOP_1, Answer
from ...graphs.files import GraphFiles
from ...graphs.sessions import Feed, LoadedGraph
from .samples import GraphSample


class Judge(ABC):
    """Turns a sample into the answer by which a quantized graph is compared with the float one."""

    @abstractmethod
    def answer(self, runtime: LoadedGraph, sample: GraphSample) -> Answer: ...

    def reference(
        self, samples: Sequence[GraphSample], open_float: Callable[[], LoadedGraph]
    ) -> Reference[GraphSample]:
        """Returns the answers to compare with, by default those of the graph that `open_float` loads."""
        return Reference(samples, partial(self.answer, open_float()))


class GraphRunner(Judge):
    """Runs a graph on samples that are its inputs. A host puts its own preprocessing and postprocessing around it."""

    def feed(self, sample: GraphSample) -> Feed:
        return sample.load()

    def calibration_feed(self, sample: GraphSample) -> Feed:
        """Returns the input to calibrate on. Calibration holds all tensors at once, so a host may crop a large one."""
        return self.feed(sample)

    def answer(self, runtime: LoadedGraph, sample: GraphSample) -> Answer:
        outputs = runtime(self.feed(sample))
        has_class_scores = np.squeeze(outputs[0]).ndim == 1
        if sample.label is None or not has_class_scores:
            return Answer(OUTPUT_ERROR, outputs)
        if not -1 <= int(sample.label) < outputs[0].size:
            raise QuantizationError(
                f"{sample.where}: the label is {sample.label}, and the model scores {outputs[0].size} classes. "
                "Number them from 0, or leave the labels out."
            )
        top_class = int(outputs[0].argmax())
        return Answer(TOP_1, top_class, truth=int(sample.label), brief=top_class)

    def try_on(self, sample: GraphSample) -> None:
        """Raises, before the long work, if the host's preprocessing or postprocessing fails on a sample."""

    def check_opens(self, files: GraphFiles) -> None:
        """Raises unless a result opens in the way that users open its source."""
