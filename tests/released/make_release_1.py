"""Made tests/fixtures/released-1. It runs only with the package of commit 10b9a00 installed.

The variables keep PaddleX from looking for its servers, and from downloading a font.

$ export PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK=True PADDLE_PDX_LOCAL_FONT_FILE_PATH="$PWD/LICENSE"
$ PYTHONPATH=tests python tests/released/make_release_1.py NEW_FOLDER
"""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import paddlex
import pictures
import release_1
import tiny
import tiny_ocr
import xxhash
import yaml
from release_1 import CALIBRATION, CLASSIFIER
from safetensors.numpy import save_file

import paddle_quant_plugin as pq

RELEASE_DIGEST = "0862be1152bbb7926e773f83788ef0e890739270b6784053206b5e68b6652790"
SOURCE_SUFFIXES = (".py", ".h", ".cpp", ".txt", ".jinja")
INTERRUPTED = 130
SIZES = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "max_position_embeddings": 160}
DECODER_SIZES = SIZES | {"num_attention_heads": 4}
WORDS = ["river", "Stone", "quick", "7", "blue,", "of", "jump", "量化", "weight", "(x)", "and", "zero.", "The", "42"]


def refuse_other_code(commit, release_digest):
    package = Path(pq.__file__).parent
    names = [path.relative_to(package).as_posix() for path in package.rglob("*") if path.suffix in SOURCE_SUFFIXES]
    digest = hashlib.sha256()
    for name in sorted(names):
        digest.update(name.encode())
        digest.update((package / name).read_bytes())
    if digest.hexdigest() != release_digest:
        sys.exit(f"{package} is not the code of commit {commit}. Install a clean checkout of that commit.")


def cli(*arguments, status=0):
    """As the tests' fixture of this name."""
    from paddle_quant_plugin.cli.app import main

    ended = None
    with tempfile.TemporaryFile("w+") as printed:
        sys.stdout.flush()
        terminal = os.dup(1)
        os.dup2(printed.fileno(), 1)
        try:
            main(arguments)
        except SystemExit as error:
            ended = error.code or 0
        finally:
            sys.stdout.flush()
            os.dup2(terminal, 1)
            os.close(terminal)
        assert ended == status, arguments
        printed.seek(0)
        return SimpleNamespace(json=json.load(printed) if "--json" in arguments else None)


def run(command, status=0):
    return cli(*command.split(), status=status)


def write_json(path, document):
    Path(path).write_text(json.dumps(document, indent=1) + "\n")


@contextlib.contextmanager
def working_in(root):
    before = Path.cwd()
    os.chdir(root)
    try:
        with mock.patch.dict(os.environ, PADDLE_QUANT_CACHE=str(root / "cache")):
            yield
    finally:
        os.chdir(before)


def make_sources():
    tiny.save(tiny.build("llama", **DECODER_SIZES), Path("sources/llama"))
    tiny.save(tiny.build("ernie", num_hidden_layers=1, **SIZES), Path("sources/ernie"))
    pictures.colour_classifier(Path("sources/lcnet"))
    Path("sources/ocr.yaml").write_text(yaml.safe_dump(tiny_ocr.write(Path("sources/ocr"))))
    for path in Path("sources").rglob("*.info"):
        path.unlink()


def make_data():
    random = np.random.default_rng(0)

    def sentence(words):
        return " ".join(random.choice(WORDS, words))

    Path("data/calib.txt").write_text("".join(sentence(8) + "\n" for _ in range(24)), "utf-8")
    Path("data/dev.txt").write_text("".join(sentence(8) + "\n" for _ in range(8)), "utf-8")
    rows = [{"text": sentence(2 + index % 3), "label": index % 3} for index in range(24)]
    Path("data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pictures.write_images(Path("data/images"), 8)
    for name in ("calib", "dev"):
        np.savez_compressed(f"data/{name}.npz", x=pictures.preprocessed(mixed_colours(random, 4)))


def mixed_colours(random, count):
    """Images between the classes, on which the scores do not saturate.

    A whole pixel value lies halfway between two codes of the ONNX model's input, where a last bit decides.
    """
    colours = random.uniform(70, 170, (count, 1, 1, 3)).astype(np.float32)
    return np.ascontiguousarray(np.broadcast_to(colours, (count, 32, 32, 3)))


def store_outputs(folder, decodes=False):
    model = release_1.load(folder)
    ids = tiny.ids(batch=12, tokens=5).numpy()
    outputs = {"input_ids": ids, "logits": release_1.logits(model, ids)}
    if decodes:
        outputs["decoded_logits"] = release_1.decoded_logits(model, ids)
    np.savez(f"{folder}.npz", **outputs)


def make_dynamic_results(scratch):
    static = "--scheme w8a8+kvint8 --static-activations --static-kv"
    run(f"quantize sources/llama {static} {CALIBRATION} --no-verify --work-dir results/static-scales")
    store_outputs("results/static-scales", decodes=True)

    qwen = tiny.build("qwen2", **DECODER_SIZES)
    head = qwen.lm_head.weight
    head.set_value(head.astype("float16").astype("float32"))  # so that it is stored in 16 bits
    tiny.save(qwen, scratch / "qwen2")
    options = "--scheme w8a16+kvint8 --exclude lm_head"
    run(f"quantize {scratch}/qwen2 {options} {CALIBRATION} --no-verify --work-dir results/float-head")
    store_outputs("results/float-head", decodes=True)

    tiny.save(tiny.build("electra", embedding_size=16, num_labels=5, **SIZES), scratch / "electra")
    options = "--scheme w4a16 --symmetric --group-size 32"  # which leaves the MLP a ragged group
    run(f"quantize {scratch}/electra {options} {CALIBRATION} --no-verify --work-dir results/layer-by-layer")
    assert run("inspect results/layer-by-layer --json").json["runtime"]["path"] == "layer-by-layer"
    store_outputs("results/layer-by-layer")

    encoder = zoo.AutoModelForSequenceClassification.from_pretrained("sources/ernie", quantize="w8a8")
    encoder.save_pretrained("results/encoder", max_shard_size="16KB")
    store_outputs("results/encoder")


def store_class_scores(path, predictor):
    images = mixed_colours(np.random.default_rng(1), 12)
    np.savez_compressed(path, images=images, scores=release_1.class_scores(predictor, images))


def make_static_results():
    run("quantize sources/lcnet --calib data/images --eval data/images.txt --work-dir results/onnx")
    run("quantize sources/lcnet --scheme w8a16 --eval data/dev.npz --work-dir results/weight-only")
    for name in ("onnx", "weight-only"):
        store_class_scores(f"results/{name}.npz", paddlex.create_model(CLASSIFIER, f"results/{name}"))

    run("quantize sources/ocr.yaml --calib sources/ocr/pages --work-dir results/pipeline")
    np.savez("results/pipeline.npz", **release_1.read_page(paddlex.create_pipeline("results/pipeline/pipeline.yaml")))


def make_cache():
    keys = {}
    for name, recipe in release_1.CACHED_MODELS.items():
        predictor = paddlex.create_model(CLASSIFIER, "sources/lcnet", quantize=recipe)
        keys[name] = predictor.model_dir.name
        store_class_scores(f"cached/{name}.npz", predictor)
    write_json("cached/keys.json", keys)

    with mock.patch.object(xxhash, "xxh3_128", wraps=xxhash.xxh3_128) as hashing:
        pipeline = paddlex.create_pipeline("sources/ocr.yaml", quantize=release_1.CACHED_PIPELINE)
    np.savez("cached/pipeline.npz", **release_1.read_page(pipeline))
    key = pipeline.text_rec_model.model_dir.parent.name
    hashed = [call.args[0] for call in hashing.call_args_list if call.args]
    identity = next(each for each in hashed if xxhash.xxh3_128(each).hexdigest() == key)
    Path(release_1.PIPELINE_IDENTITY).write_bytes(identity)
    release_1.replace_in_texts(Path("cache"), key, release_1.PIPELINE_KEY)
    Path("cache", key).rename("cache/pipeline")
    Path("cache", f"{key}.lock").unlink(missing_ok=True)


def make_interrupted_run(scratch):
    replace = Path.replace

    def replace_and_interrupt(path, target):
        """Presses Ctrl-C just after the first resume point has been put in place."""
        replace(path, target)
        if target.suffix == ".safetensors":
            raise KeyboardInterrupt

    with mock.patch.object(Path, "replace", replace_and_interrupt):
        run(release_1.INTERRUPTED_QUANTIZE, INTERRUPTED)

    root = Path.cwd()
    with working_in(shutil.copytree(root, scratch / "resumed")):
        run(release_1.INTERRUPTED_QUANTIZE)
        store_outputs("interrupted/quantize")
        shutil.copy("interrupted/quantize.npz", root / "interrupted")


def make_qat_checkpoint():
    """The state dict of a user's own training loop."""
    images = pictures.noise(12, 3, 6, 6)
    batch = paddle.to_tensor(images)
    student = pq.prepare_qat(pictures.randomized(release_1.small_cnn()), calib=[batch], distill=True)
    optimizer = paddle.optimizer.Adam(1e-3, parameters=student.parameters())
    for _ in range(3):
        loss, _ = student(batch)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    state = {name: tensor.numpy() for name, tensor in student.state_dict().items()}
    save_file(state, "results/qat-state.safetensors")
    np.savez("results/qat-state.npz", images=images, logits=pq.convert(student)(batch).numpy())


def remove_machine_paths(root, scratch):
    for log in root.rglob("quantize.log"):
        command = log.read_text().partition("\n")[0]
        log.write_text(command + "\n")  # the rest is the hosts' own
    release_1.replace_in_texts(root, str(root), release_1.ROOT)
    release_1.replace_in_texts(root, str(scratch), f"{release_1.ROOT}/not-stored")
    for path in filter(Path.is_file, root.rglob("*")):
        for folder in (root.parent, sys.prefix, Path(pq.__file__).parent, Path(__file__).parent.parent):
            assert str(folder).encode() not in path.read_bytes(), f"{path} names {folder}"


def make(target):
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary, "root").resolve()
        scratch = Path(temporary, "scratch").resolve()
        for name in ("sources", "data", "results", "cached", "interrupted"):
            (root / name).mkdir(parents=True)
        with working_in(root):
            make_sources()
            make_data()
            make_interrupted_run(scratch)
            make_dynamic_results(scratch)
            make_qat_checkpoint()
            make_static_results()
            make_cache()
        remove_machine_paths(root, scratch)
        (root / ".gitattributes").write_text("# Fingerprints cover these bytes, line endings included.\n* -text\n")
        shutil.copytree(root, target, copy_function=shutil.copyfile)


if __name__ == "__main__":
    refuse_other_code("10b9a00", RELEASE_DIGEST)
    if len(sys.argv) != 2 or os.path.exists(sys.argv[1]):
        sys.exit("Name one folder that does not exist yet.")
    make(Path(sys.argv[1]).absolute())
