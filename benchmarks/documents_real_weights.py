"""Real weights in PaddleOCR-VL's own classes: SmolLM2 as its decoder, and ViT-Base or SmolVLM's SigLIP as its tower."""

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (safetensors needs it for bfloat16)
import numpy as np
import paddlex
from common import HERE, THREADS, finish, parser, quantize, row, smol, source_folder, target
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

sys.path.append(str(HERE.parent / "tests"))  # for tiny_documents, which writes a folder of any size

VL = "PaddleOCR-VL-0.9B"
SIGLIP = "HuggingFaceTB/SmolVLM-256M-Instruct"
VIT = "google/vit-base-patch16-224"
VIT_NAMES = {
    "patch_embeddings.projection": "patch_embedding",
    "encoder.layer.": "encoder.layers.",
    "attention.attention.query": "self_attn.q_proj",
    "attention.attention.key": "self_attn.k_proj",
    "attention.attention.value": "self_attn.v_proj",
    "attention.output.dense": "self_attn.out_proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "layernorm_before": "layer_norm1",
    "layernorm_after": "layer_norm2",
    "vit.layernorm": "post_layernorm",
}
MOST_KL = {"w8a8": 0.008, "w4a16": 0.075}  # as in fidelity.py
WINDOW = 512
CALIBRATION_WINDOWS = 32
TEST_WINDOWS = 16
PHOTOS = 24
SAME_IN_BOTH = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def folder_with(folder: Path, changes: dict[str, Any], real: dict[str, np.ndarray]) -> Path:
    """A tiny model with these `changes` to its config, whose files hold the `real` tensors in place of random ones."""
    import tiny_documents

    shutil.rmtree(folder, ignore_errors=True)
    tiny_documents.write(folder, VL, changes)
    tensors = load_file(folder / "model.safetensors")
    assert real.keys() <= tensors.keys()
    tensors |= {name: values.astype(np.float32) for name, values in real.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def windows(source: Path, text: Path, count: int) -> list[dict[str, np.ndarray]]:
    from tokenizers import Tokenizer

    ids = Tokenizer.from_file(str(source / "tokenizer.json")).encode(text.read_text("utf-8")).ids
    rows = np.array(ids[: count * WINDOW]).reshape(count, 1, WINDOW)
    positions = np.tile(np.arange(WINDOW), (3, 1, 1))
    return [{"input_ids": each, "position_ids": positions, "attention_mask": np.ones_like(each)} for each in rows]


def log_probabilities(model: Any, window: dict[str, np.ndarray]) -> np.ndarray:
    import paddle

    logits = model(**{name: paddle.to_tensor(values) for name, values in window.items()})[0]
    return log_softmax(logits.numpy()[0, :-1], axis=-1)


def decoder(options: argparse.Namespace) -> None:
    import paddle_quant_plugin

    source = source_folder(smol("135M"))
    config = json.loads((source / "config.json").read_text())
    changes = {name: config[name] for name in (*SAME_IN_BOTH, "num_key_value_heads", "vocab_size", "rope_theta")}
    changes |= {"rms_norm_eps": config["rms_norm_eps"], "head_dim": 64}
    changes["rope_scaling"] = {"type": "default", "mrope_section": [8, 12, 12]}
    weights = load_file(source / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    exact = paddlex.create_predictor(VL, model_dir=str(folder_with(options.work / "smol", changes, weights))).infer
    calibration = windows(source, options.data / "wikitext2-valid.txt", CALIBRATION_WINDOWS)
    test = windows(source, options.data / "wikitext2-test.txt", TEST_WINDOWS)

    row("SmolLM2-135M as the decoder", "Float perplexity", "Perplexity", "KL")
    for scheme, most_kl in MOST_KL.items():
        ours = paddle_quant_plugin.quantize(exact, scheme, calibration)
        figures = []
        for window in test:
            expected = log_probabilities(exact, window)
            actual = log_probabilities(ours, window)
            truth = np.arange(WINDOW - 1), window["input_ids"][0, 1:]
            kl = (np.exp(expected) * (expected - actual)).sum(1).mean()
            figures.append([-expected[truth].mean(), -actual[truth].mean(), kl])
        float_loss, loss, kl = np.mean(figures, axis=0).tolist()
        row(scheme, float(np.exp(float_loss)), float(np.exp(loss)), kl)
        target(f"{scheme}: KL", kl, "<=", most_kl)


def patch_states(predictor: Any, images: list[Path], use_rope: bool) -> np.ndarray:
    return np.concatenate([states_of_one(predictor, image, use_rope) for image in images])


def states_of_one(predictor: Any, image: Path, use_rope: bool) -> np.ndarray:
    import paddle

    inputs = predictor.processor.preprocess([{"image": str(image), "query": ""}], 112_896, 400_000)
    patches = len(inputs["pixel_values"])
    output = predictor.infer.visual(
        inputs["pixel_values"][None],
        image_grid_thw=[tuple(inputs["image_grid_thw"][0].tolist())],
        position_ids=paddle.arange(patches),
        cu_seqlens=paddle.to_tensor([0, patches]),
        interpolate_pos_encoding=True,
        return_pooler_output=False,
        use_rope=use_rope,
    )
    return output.last_hidden_state[0].numpy()


def cosines(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (one * other).sum(1) / np.linalg.norm(one, axis=1) / np.linalg.norm(other, axis=1)


def siglip_weights() -> dict[str, np.ndarray]:
    stored = load_file(source_folder(SIGLIP) / "model.safetensors")
    return {
        name.replace("model.", "visual.", 1): values
        for name, values in stored.items()
        if name.startswith("model.vision_model.")
    }


def vit_weights() -> dict[str, np.ndarray]:
    """Without the class token, which this tower does not have."""
    stored = load_file(source_folder(VIT) / "model.safetensors")
    weights = {"embeddings.position_embedding.weight": stored["vit.embeddings.position_embeddings"][0, 1:]}
    for name, values in stored.items():
        if name.startswith("vit.") and name.endswith((".weight", ".bias")):
            for theirs, ours in VIT_NAMES.items():
                name = name.replace(theirs, ours)
            weights[name.removeprefix("vit.")] = values
    return {f"visual.vision_model.{name}": values for name, values in weights.items()}


def vision_encoder(title: str, weights: dict[str, np.ndarray], image_size: int, options: argparse.Namespace) -> None:
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    changes = {"vision_config": sizes | {"image_size": image_size, "patch_size": 16}}
    folder = folder_with(options.work / title, changes, weights)
    preprocessing = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))

    listed = (options.data / "imagenet/eval.txt").read_text().splitlines()[:PHOTOS]
    images = {
        "pages": sorted((options.ocr / "documents/eval").glob("*.png")),
        "photos": [options.data / "imagenet" / line.split()[0] for line in listed],
    }
    exact = paddlex.create_predictor(VL, model_dir=str(folder))
    expected = {
        use_rope: {kind: patch_states(exact, paths, use_rope) for kind, paths in images.items()}
        for use_rope in (True, False)
    }
    row(f"{title} as the tower, mean cosine", "Rotary", *images)
    for scheme, algorithm in (("w8a8", "auto"), ("w8a8", "rtn"), ("w8a16", "auto")):
        result = options.work / f"{title}-{scheme}-{algorithm}"
        quantize(folder, result, "--scheme", scheme, "--algorithm", algorithm, "--no-verify")
        ours = paddlex.create_predictor(VL, model_dir=str(result))
        for use_rope, exact_states in expected.items():
            states = {kind: patch_states(ours, paths, use_rope) for kind, paths in images.items()}
            means = [float(cosines(states[kind], exact_states[kind]).mean()) for kind in images]
            row(f"{scheme} by {algorithm}", use_rope, *(f"{mean:.5f}" for mean in means))
            if (scheme, algorithm) == ("w8a8", "auto"):
                target(f"{title}: mean cosine", min(means), ">=", 0.999)


def siglip(options: argparse.Namespace) -> None:
    vision_encoder("SigLIP", siglip_weights(), 512, options)


def vit(options: argparse.Namespace) -> None:
    vision_encoder("ViT", vit_weights(), 224, options)


PARTS = {"decoder": decoder, "vit": vit, "siglip": siglip}


def main() -> None:
    import paddle

    arguments = parser(__doc__, data=True)
    arguments.add_argument("--ocr", type=Path, required=True, help="for its pages; see docs/benchmarks.md")
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = arguments.parse_args()
    options.work = options.work.absolute()
    paddle.base.core.set_num_threads(THREADS)
    with paddle.no_grad():
        for part in options.parts:
            PARTS[part](options)
    finish()


if __name__ == "__main__":
    main()
