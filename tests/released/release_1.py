"""What release 1 (commit 10b9a00) stored in tests/fixtures/released-1, and how its outputs were taken.

The tests of this folder open what releases stored, and pin what the latest one's user docs show, and nothing else.
Never make the fixtures again with later code: give a later release a folder of its own.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import xxhash
from paddle import nn

FIXTURES = Path(__file__).parents[1] / "fixtures/released-1"
TEXT_SUFFIXES = (".json", ".yaml", ".html", ".log")
# Results record absolute paths, and the name of a cached pipeline is a hash over one. These stand for them.
ROOT = "{root}"
PIPELINE_KEY = "{pipeline key}"
PIPELINE_IDENTITY = "cached/pipeline-identity.json"

CLASSIFIER = "PP-LCNet_x1_0"
CACHED_MODELS = {"weight-only": "w8a16", "calibrated": {"scheme": "w8a8", "calib": "data/images"}}
CACHED_PIPELINE = {"scheme": "w8a8", "calib": "sources/ocr/pages"}

# This command was interrupted. Its paths are relative, because the identity of a run includes some of them.
CALIBRATION = "--calib data/calib.txt --calib-samples 4 --calib-seqlen 64"
INTERRUPTED_QUANTIZE = f"quantize sources/llama {CALIBRATION} --no-verify --work-dir interrupted/quantize"
DECODED_TOKENS = 2


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def replace_in_texts(folder, old, new):
    for path in folder.rglob("*"):
        if path.suffix in TEXT_SUFFIXES and old.encode() in path.read_bytes():
            path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def pipeline_key(root):
    return xxhash.xxh3_128((root / PIPELINE_IDENTITY).read_bytes()).hexdigest()


def restore(root):
    """Makes `root` what it would be had the release run there."""
    shutil.copytree(FIXTURES, root)
    replace_in_texts(root, ROOT, str(root))
    key = pipeline_key(root)
    replace_in_texts(root / "cache", PIPELINE_KEY, key)
    (root / "cache/pipeline").rename(root / "cache" / key)
    return root


def load(folder):
    is_decoder = read_json(Path(folder, "config.json"))["architectures"][0].endswith("ForCausalLM")
    loader = zoo.AutoModelForCausalLM if is_decoder else zoo.AutoModelForSequenceClassification
    return loader.from_pretrained(str(folder))


def logits(model, input_ids):
    """A row for each sample: a classifier's, or a decoder's at the last token."""
    with paddle.no_grad():
        result = model(input_ids=paddle.to_tensor(input_ids), return_dict=True)
    values = result.logits.numpy()
    return values[:, -1] if values.ndim == 3 else values


def decoded_logits(model, input_ids):
    """Of the last token. The last few go in one at a time, and so read the others from the KV cache."""
    ids = paddle.to_tensor(input_ids)
    prompt_length = ids.shape[1] - DECODED_TOKENS
    with paddle.no_grad():
        result = model(input_ids=ids[:, :prompt_length], use_cache=True, return_dict=True)
        for position in range(prompt_length, ids.shape[1]):
            token = ids[:, position : position + 1]
            result = model(input_ids=token, past_key_values=result.past_key_values, use_cache=True, return_dict=True)
    return result.logits.numpy()[:, -1]


def class_scores(predictor, images):
    """[images, classes], from a PaddleX classifier."""
    classes = 4
    scores = np.zeros((len(images), classes))
    for row, result in zip(scores, predictor.predict(list(images), topk=classes), strict=True):
        row[result["class_ids"]] = result["scores"]
    return scores


def read_page(pipeline):
    result = next(iter(pipeline.predict("sources/ocr/pages/0.png")))
    return {"texts": result["rec_texts"], "scores": result["rec_scores"], "boxes": result["rec_boxes"]}


def small_cnn():
    """A batch norm to fold, a convolution that reads another, and a linear layer."""
    return nn.Sequential(
        nn.Conv2D(3, 8, 3),
        nn.BatchNorm2D(8),
        nn.ReLU(),
        nn.Conv2D(8, 8, 3, groups=8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32, 10),
    )
