"""What release 2 (commit 349d997) stored in tests/fixtures/released-2, and how its outputs were taken."""

import shutil

import numpy as np
import paddle
import paddlex
import release_1
import tiny_documents

FIXTURES = release_1.FIXTURES.with_name("released-2")


def restore(root):
    """Puts its results in place of release 1's, in a `root` that has that one's sources and data."""
    shutil.rmtree(root / "results")
    shutil.copytree(FIXTURES / "results", root / "results")
    release_1.replace_in_texts(root / "results", release_1.ROOT, str(root))


def document_logits(folder):
    """A row for each of a few pictures, at the last token of its prompt."""
    predictor = paddlex.create_predictor(tiny_documents.VL, model_dir=folder)
    rows = []
    for seed in range(5):
        request = {"image": tiny_documents.picture(56, 84, seed), "query": "OCR:"}
        inputs = predictor.processor.preprocess([request])
        with paddle.no_grad():
            output = predictor.infer(**predictor.infer.prepare_inputs_for_generation(**inputs) | {"return_dict": True})
        rows.append(output.logits.numpy()[0, -1])
    return np.stack(rows)
