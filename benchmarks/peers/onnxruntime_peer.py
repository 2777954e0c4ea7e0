"""ONNX Runtime's dynamic int8, per channel, on a classifier: mean milliseconds a sentence.

usage: onnxruntime_peer.py MODEL_FOLDER TSV WORK_FOLDER THREADS
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.quantization import QuantType, quantize_dynamic
from transformers import AutoTokenizer


def export(folder: str, exact: Path, small: Path) -> None:
    import torch
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager").eval()
    axes = {"input_ids": {1: "tokens"}}
    torch.onnx.export(
        model, (torch.ones(1, 8, dtype=torch.long),), exact, input_names=["input_ids"], dynamic_axes=axes, dynamo=False
    )
    quantize_dynamic(exact, small, per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)


def main(folder: str, tsv: str, work: str, threads: str) -> None:
    small = Path(work, "classifier.int8.onnx")
    if not small.exists():
        export(folder, Path(work, "classifier.onnx"), small)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session, tokenizer = onnxruntime.InferenceSession(small, options), AutoTokenizer.from_pretrained(folder)
    texts, labels = zip(*(line.split("\t") for line in Path(tsv).read_text("utf-8").splitlines()[1:]), strict=True)
    inputs = [{"input_ids": np.array([ids])} for ids in tokenizer(list(texts))["input_ids"]]
    session.run(None, inputs[0])
    start = time.perf_counter()
    answers = [session.run(None, each)[0].argmax() for each in inputs]
    milliseconds = 1e3 * (time.perf_counter() - start) / len(inputs)
    print(
        json.dumps(
            {
                "ms": milliseconds,
                "mb": small.stat().st_size / 1e6,
                "accuracy": np.mean(np.array(labels, int) == answers),
            }
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
