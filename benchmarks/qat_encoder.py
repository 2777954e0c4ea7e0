"""DistilBERT on SST-2 with 4-bit weights per channel and int8 activations: rounding, calibration and training."""

import numpy as np
import onnxruntime
import paddle
import paddlenlp.transformers as zoo
from common import DISTILBERT, finish, paddle_quant, parser, quantize, row, target

import paddle_quant_plugin as pq

options = parser(__doc__, data=True).parse_args()
train, dev, trained = options.data / "sst2-train.tsv", options.data / "sst2-dev.tsv", options.work / "distilbert-qat"
shared = "--scheme", "w4a16", "--group-size", -1, "--eval", dev

row("Method", "MB", "Accuracy", "Float accuracy", "KL")
figures = {}
for name, make in (
    ("rtn", lambda: quantize(DISTILBERT, options.work / "distilbert-rtn", *shared, "--algorithm", "rtn")),
    ("calibrated", lambda: quantize(DISTILBERT, options.work / "distilbert-ptq", *shared, "--calib", train)),
    (
        "qat",
        lambda: paddle_quant(
            "qat", DISTILBERT, *shared, "--train", train, "--batch-size", 32, "--work-dir", trained, "--overwrite"
        ),
    ),
):
    report = make()
    figures[name] = report["fidelity"]
    row(name, report["size"]["bytes"] / 1e6, *map(figures[name].get, ("accuracy", "float_accuracy", "kl")))
target("KL over round-to-nearest's", figures["qat"]["kl"] / figures["rtn"]["kl"], "<=", 0.5)
target("points lost", figures["qat"]["drop"], "<=", 1)

tokenizer = zoo.AutoTokenizer.from_pretrained(str(trained))
sentences = [
    np.array([tokenizer(line.split("\t")[0])["input_ids"]]) for line in dev.read_text("utf-8").splitlines()[1:]
]
model = zoo.AutoModelForSequenceClassification.from_pretrained(str(trained))
pq.export(trained, options.work / "distilbert-onnx", "onnx", overwrite=True)
session = onnxruntime.InferenceSession(options.work / "distilbert-onnx/inference.onnx")
exported = [session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0].argmax() for ids in sentences]
converted = [model(paddle.to_tensor(ids)).numpy().argmax() for ids in sentences]
target("agreement of the ONNX export with the kernels", np.mean(np.equal(exported, converted)), ">=", 0.995)
finish()
