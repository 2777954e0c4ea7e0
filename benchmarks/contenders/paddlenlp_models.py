"""Text models behind PaddleNLP's own interfaces."""

from pathlib import Path

import numpy as np
import paddle
from paddlenlp import Taskflow, transformers
from paddlenlp.taskflow import task

from ..processes import THREADS

NO_TOKEN = -1
SCHEMA = ["时间", "人物", "地点"]
UIE_BASE = {"vocab_size": 40000, "max_position_embeddings": 2048, "type_vocab_size": 4, "use_task_id": True}


class Decoder:
    def __init__(self, folder: Path) -> None:
        self._model = transformers.AutoModelForCausalLM.from_pretrained(str(folder))

    def generate(self, prompts: list[list[int]], count: int, options: dict[str, object]) -> list[list[int]]:
        ids = paddle.to_tensor(prompts)
        mask = paddle.ones_like(ids)
        written = self._model.generate(ids, attention_mask=mask, max_new_tokens=count, eos_token_id=NO_TOKEN, **options)
        return written[0].tolist()


class Encoder:
    def __init__(self, folder: Path, is_classifier: bool) -> None:
        loader = transformers.AutoModelForSequenceClassification if is_classifier else transformers.AutoModel
        self._model = loader.from_pretrained(str(folder))
        self._is_classifier = is_classifier

    def export(self, folder: Path) -> None:
        import paddle_quant_plugin as pq

        pq.export(self._model, folder, "onnx")

    def infer(self, batches: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
        outputs = []
        for batch in batches:
            output = self._model(**{name: paddle.to_tensor(values) for name, values in batch.items()})
            outputs.append((output if self._is_classifier else output[0]).numpy())
        return outputs


def write_float_program(source: Path, folder: Path) -> None:
    """Writes a classifier for Paddle Inference. PaddleNLP reads Hugging Face's file only if something is quantized."""
    import paddle_quant_plugin as pq

    nearly_float = {"scheme": "w8a16", "include": "position_embeddings"}
    pq.export(
        transformers.AutoModelForSequenceClassification.from_pretrained(str(source), quantize=nearly_float), folder
    )


def write_random_uie(folder: Path, text: str, blocks: int) -> None:
    """Writes a model of uie-base's width. Its heads are lowered, so that it finds as few spans as a real one."""
    paddle.seed(0)
    model = transformers.UIE(transformers.ErnieConfig(num_hidden_layers=blocks, **UIE_BASE))
    for head in (model.linear_start, model.linear_end):
        head.bias.set_value(paddle.full([1], -4.0))
    model.save_pretrained(str(folder))
    characters = sorted(set(text).union(*SCHEMA))
    vocabulary = folder / "vocab.txt"
    vocabulary.write_text("\n".join(["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]", *characters]), "utf-8")
    transformers.ErnieTokenizer(str(vocabulary), model_max_length=512).save_pretrained(str(folder))


class Extractor:
    """Taskflow runs without its downloads and its usage report."""

    def __init__(self, folder: Path) -> None:
        task.download_check = lambda name: None
        task.download_file = lambda *arguments: None
        self.extract = Taskflow("information_extraction", schema=SCHEMA, task_path=str(folder), num_threads=THREADS)
