"""DistilBERT on SST-2 in w8a8, against float PaddleNLP and ONNX Runtime's dynamic int8."""

import statistics
import sys

from common import DISTILBERT, HERE, THREADS, finish, parser, quantize, row, run, source_folder, target

options = parser(__doc__, data=True, peers=True).parse_args()
folder, dev = options.work / "distilbert-w8a8", options.data / "sst2-dev.tsv"

report = quantize(DISTILBERT, folder, "--scheme", "w8a8", "--eval", dev)
fidelity = report["fidelity"]
row("MB", "Accuracy", "Float accuracy", "Agreement", "Speed over float PaddleNLP")
row(
    report["size"]["bytes"] / 1e6,
    fidelity["accuracy"],
    fidelity["float_accuracy"],
    fidelity["agreement"],
    report["speed"]["speedup"],
)
target("agreement", fidelity["agreement"], ">=", 0.99)
target("MB", report["size"]["bytes"] / 1e6, "<=", 75)
target("speed over float PaddleNLP", report["speed"]["speedup"], ">=", 3)
if options.peer_python:
    ours, peer = [], []
    for _ in range(5):
        ours.append(run(sys.executable, HERE / "probe.py", "classifier", folder, dev))
        peer.append(
            run(
                options.peer_python,
                HERE / "peers/onnxruntime_peer.py",
                source_folder(DISTILBERT),
                dev,
                options.work,
                THREADS,
            )
        )
    our_ms, peer_ms = (statistics.median(each["ms"] for each in runs) for runs in (ours, peer))
    row("ms a sentence", "ONNX Runtime int8", "its accuracy")
    row(our_ms, peer_ms, peer[0]["accuracy"])
    ratios = sorted(theirs["ms"] / mine["ms"] for mine, theirs in zip(ours, peer, strict=True))
    print(f"  In five alternating rounds, the ratio ran from {ratios[0]:.2f} to {ratios[-1]:.2f}.")
    target("speed over ONNX Runtime int8", statistics.median(ratios), ">=", 1)
finish()
