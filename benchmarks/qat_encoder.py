"""DistilBERT on SST-2 with 4-bit weights per channel and int8 activations: rounding, calibration and training."""

from pathlib import Path

import numpy as np
import onnxruntime
import paddle
from common import DISTILBERT, Figures, finish, megabytes, paddle_quant, parser, quantize, row, sentences_of, target
from paddlenlp.transformers import AutoModelForSequenceClassification, AutoTokenizer

import paddle_quant_plugin as pq


def print_method(name: str, report: Figures) -> None:
    fidelity = report["fidelity"]
    row(name, megabytes(report), fidelity.get("accuracy"), fidelity.get("float_accuracy"), fidelity.get("kl"))


def onnx_agreement(trained: Path, dev: Path, work: Path) -> float:
    """The share of sentences on which the ONNX export answers as the kernels do."""
    tokenizer = AutoTokenizer.from_pretrained(str(trained))
    model = AutoModelForSequenceClassification.from_pretrained(str(trained))
    exported = work / "distilbert-onnx"
    pq.export(trained, exported, "onnx", overwrite=True)
    session = onnxruntime.InferenceSession(exported / "inference.onnx")

    agreements = []
    for sentence in sentences_of(dev):
        ids = np.array([tokenizer(sentence)["input_ids"]])
        onnx_logits = session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
        kernel_logits = model(paddle.to_tensor(ids)).numpy()
        agreements.append(onnx_logits.argmax() == kernel_logits.argmax())
    return np.mean(agreements)


def main() -> None:
    options = parser(__doc__, data=True).parse_args()
    train = options.data / "sst2-train.tsv"
    dev = options.data / "sst2-dev.tsv"
    trained = options.work / "distilbert-qat"
    shared = ["--scheme", "w4a16", "--group-size", -1, "--eval", dev]

    row("Method", "MB", "Accuracy", "Float accuracy", "KL")
    rtn = quantize(DISTILBERT, options.work / "distilbert-rtn", *shared, "--algorithm", "rtn").report
    print_method("rtn", rtn)
    calibrated = quantize(
        DISTILBERT, options.work / "distilbert-ptq", *shared, "--calib", train, "--calib-seqlen", 128
    ).report
    print_method("calibrated", calibrated)
    training = [*shared, "--train", train, "--batch-size", 32, "--overwrite"]
    no_steps = ["--steps", 1, "--learning-rate", 1e-12, "--work-dir", options.work / "distilbert-start"]
    start = paddle_quant("qat", DISTILBERT, *training, *no_steps).report
    print_method("qat, before its steps", start)
    qat = paddle_quant("qat", DISTILBERT, *training, "--work-dir", trained).report
    print_method("qat", qat)

    target("KL over that of quantize", qat["fidelity"]["kl"] / calibrated["fidelity"]["kl"], "<=", 0.75)
    target("KL over that before its steps", qat["fidelity"]["kl"] / start["fidelity"]["kl"], "<=", 0.75)
    target("points lost", qat["fidelity"]["drop"], "<=", 1)
    target("agreement of the ONNX export with the kernels", onnx_agreement(trained, dev, options.work), ">=", 0.995)
    finish()


if __name__ == "__main__":
    main()
