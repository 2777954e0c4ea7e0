"""The engines that run a graph or read a page. Each imports its own library, as no environment has all of them."""

from pathlib import Path

import numpy as np

from ..processes import THREADS

Batch = dict[str, np.ndarray]
PADDLEOCR_LONGEST_SIDE = 4000


class Engine:
    def run(self, batch: Batch) -> np.ndarray:
        raise NotImplementedError

    def infer(self, batches: list[Batch]) -> list[np.ndarray]:
        return [self.run(batch) for batch in batches]

    def run_all(self, batches: list[Batch]) -> None:
        """Keeps no output, so that large ones need no fresh memory."""
        for batch in batches:
            self.run(batch)


class OnnxRuntime(Engine):
    def __init__(self, graph: Path) -> None:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = THREADS
        self._session = onnxruntime.InferenceSession(graph, settings)

    def run(self, batch: Batch) -> np.ndarray:
        if any(each.name == "token_type_ids" for each in self._session.get_inputs()):
            batch = batch | {"token_type_ids": np.zeros_like(batch["input_ids"])}
        return self._session.run(None, batch)[0]


class Ours(OnnxRuntime):
    def __init__(self, folder: Path, threads: int = THREADS) -> None:
        import paddle_quant_plugin as pq

        self._session = pq.open_session(folder, threads)


class OpenVinoInt8(Engine):
    """NNCF quantizes the graph in its default settings."""

    def __init__(self, graph: Path, calibration: list[Batch]) -> None:
        import nncf
        import openvino

        model = nncf.quantize(openvino.convert_model(graph), nncf.Dataset(calibration))
        self._model = openvino.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": THREADS})

    def run(self, batch: Batch) -> np.ndarray:
        return self._model(batch)[0]


class FasterPaddle:
    """It runs its own copy of PP-OCRv6 in float, and shrinks a page no more than PaddleOCR does."""

    def __init__(self, size: str) -> None:
        from faster_paddle import OcrEngine

        self._engine = OcrEngine(model_size=size, threads=THREADS, det_max_side=PADDLEOCR_LONGEST_SIDE)

    def read(self, pages: list[Path]) -> list[list[str]]:
        results = [self._engine.ocr(page.read_bytes()) for page in pages]
        return [[line["text"] for line in result["bounds"].values()] for result in results]
