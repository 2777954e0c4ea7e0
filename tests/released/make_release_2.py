"""Made tests/fixtures/released-2. It runs only with the package of commit 349d997 installed.

Its sources and data are those of released-1, and are not stored twice.

$ export PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK=True PADDLE_PDX_LOCAL_FONT_FILE_PATH="$PWD/LICENSE"
$ PYTHONPATH=tests python tests/released/make_release_2.py NEW_FOLDER
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
import paddlex
import release_1
import release_2
import tiny
import tiny_documents
from make_release_1 import refuse_other_code, remove_machine_paths, run, store_outputs, working_in
from release_1 import CALIBRATION

import paddle_quant_plugin as pq

RELEASE_DIGEST = "3aa4bcd095a5d060e3653d4e8866befbb08a45a739f02d25c52583271d3b0d62"


def make_format_2(scratch):
    """Rotated layers, of which a budget has given some 5 or 6 bits."""
    tiny.save(tiny.build("llama"), scratch / "llama")
    options = "--scheme w4a16 --rotate --max-size 62kB --eval data/dev.txt"
    run(f"quantize {scratch}/llama {options} {CALIBRATION} --work-dir results/format-2")
    layers = release_1.read_json("results/format-2/quantization.json")["layers"].values()
    assert any(each.get("rotated") for each in layers) and {5, 6} <= {each["format"]["bits"] for each in layers}
    store_outputs("results/format-2", decodes=True)


def make_pipeline():
    run("quantize sources/ocr.yaml --scheme w8a8 --calib sources/ocr/pages --work-dir results/pipeline")
    np.savez("results/pipeline.npz", **release_1.read_page(paddlex.create_pipeline("results/pipeline/pipeline.yaml")))


def make_document_model(scratch):
    vision_encoder = {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1}
    vision_encoder = tiny_documents.CONFIGS[tiny_documents.VL]["vision_config"] | vision_encoder
    tiny_documents.write(scratch / "vl", tiny_documents.VL, {"vision_config": vision_encoder})
    counts = "--calib-samples 4 --eval-samples 2 --calib-seqlen 48 --eval-seqlen 48"
    run(f"quantize {scratch}/vl --scheme w8a8 --calib sources/ocr/pages {counts} --work-dir results/document")
    np.savez("results/document.npz", logits=release_2.document_logits("results/document"))


def make_training_checkpoint():
    """As PaddleNLP's Trainer saves a model in training."""
    student = pq.prepare_qat(release_1.load("sources/ernie"), "w4a16", group_size=16, distill=True)
    optimizer = paddle.optimizer.Adam(3e-3, parameters=student.parameters())
    ids = tiny.ids(batch=12, tokens=5)
    for _ in range(8):
        loss, _ = student(ids)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    student.save_pretrained("results/checkpoint", safe_serialization=True)
    np.savez("results/checkpoint.npz", input_ids=ids.numpy(), logits=release_1.logits(pq.convert(student), ids.numpy()))


def make(target):
    with tempfile.TemporaryDirectory() as temporary:
        root = release_1.restore(Path(temporary, "root").resolve())
        scratch = Path(temporary, "scratch").resolve()
        shutil.rmtree(root / "results")
        with working_in(root):
            make_format_2(scratch)
            make_pipeline()
            make_document_model(scratch)
            make_training_checkpoint()
        remove_machine_paths(root, scratch)
        shutil.copytree(root / "results", target / "results", copy_function=shutil.copyfile)
        shutil.copyfile(root / ".gitattributes", target / ".gitattributes")


if __name__ == "__main__":
    refuse_other_code("349d997", RELEASE_DIGEST)
    if len(sys.argv) != 2 or os.path.exists(sys.argv[1]):
        sys.exit("Name one folder that does not exist yet.")
    make(Path(sys.argv[1]).absolute())
