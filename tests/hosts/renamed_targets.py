"""Renames each target of the patch table in a fork of its own, activates the plugin there, and prints the outcomes."""

import functools
import json
import os
import sys
from importlib import import_module

import paddleocr
import paddlex

import paddlenlp  # isort: skip

import paddle_quant_plugin as pq
from paddle_quant_plugin.hosts import patches, patching

LLAMA, UIE, DOCUMENT, CONFIG = sys.argv[1:]
RECOGNIZER = os.path.join(os.path.dirname(CONFIG), "rec")


def from_pretrained(model_class, folder):
    loader = getattr(model_class, "from_pretrained", None) or model_class.from_pretrained_moved
    return loader(folder, quantize="w8a16")


def document_model():
    return paddlex.create_model("PaddleOCR-VL-0.9B", DOCUMENT, quantize="w8a16")


REQUESTS = {
    patches.PADDLENLP_MODELS: lambda: from_pretrained(paddlenlp.transformers.LlamaForCausalLM, LLAMA),
    patches.TASKFLOW: lambda: paddlenlp.Taskflow("information_extraction", schema=["a"], task_path=UIE, quantize="w8"),
    patches.PADDLEX_MODELS: lambda: paddlex.create_model("PP-OCRv4_mobile_rec", RECOGNIZER, quantize="w8a16"),
    patches.PADDLEX_PIPELINES: lambda: paddlex.create_pipeline(CONFIG, quantize="w8a16"),
    patches.PADDLEX_DYNAMIC_MODELS: document_model,
    patches.PADDLEOCR_MODELS: lambda: paddleocr.TextRecognition(model_dir=RECOGNIZER, quantize="w8a16"),
    patches.PADDLEOCR_PIPELINES: lambda: paddleocr.PaddleOCR(paddlex_config=CONFIG, quantize="w8a16"),
    patches.LAZY_PADDLENLP: lambda: from_pretrained(paddlenlp.transformers.LlamaForCausalLM, LLAMA),
    patches.LAZY_PADDLEX: document_model,
}


def rename(target):
    """Every class has a constructor, so that is lost with its class."""
    module, _, path = target.partition(":")
    *owners, name = path.removesuffix(".__init__").removesuffix(".__call__").split(".")
    owner = functools.reduce(getattr, owners, import_module(module))
    owner = next(each for each in getattr(owner, "__mro__", [owner]) if name in vars(each))
    setattr(owner, f"{name}_moved", vars(owner)[name])
    delattr(owner, name)


def answer_to(request):
    try:
        request()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def outcome(feature, target):
    others = {
        each: patching.find_target(each)
        for patch in feature.patches
        for each in patch.targets
        if not patch.takes_quantize and each != target
    }
    rename(target)
    pq.activate()
    lost = [each for each in patches.FEATURES if patching.apply_patches(each)]
    return {
        "lost": [each.name for each in lost],
        "half patched": [
            each for each, found in others.items() if vars(found.owner).get(found.name, found.value) is not found.value
        ],
        "answers": [answer_to(REQUESTS[each]) for each in lost if each in REQUESTS],
    }


sys.modules["paddlenlp.taskflow.task"].download_check = lambda task: None
TABLE = [
    (feature, target)
    for feature in patches.FEATURES
    for patch in feature.patches
    for target in patch.targets
    if "__dict__" not in target
]
for _, target in TABLE:
    patching.find_target(target)
for feature, target in TABLE:
    if not os.fork():
        print("OUTCOME", json.dumps([target, outcome(feature, target)]), flush=True)
        os._exit(0)
    os.wait()
