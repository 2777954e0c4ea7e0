"""PaddleX's document models through its real predictor. The oracle is the host's own float model."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import paddle
import paddlex
import pictures
import pytest
import tiny_documents
from paddlex.inference.models.common.transformers.generation import GenerationMixin
from paddlex.inference.models.doc_vlm.modeling.paddleocr_vl._ernie import Ernie4_5Model
from paddlex.inference.models.doc_vlm.modeling.paddleocr_vl._siglip import SiglipVisionModel
from PIL import Image
from rapidfuzz.distance import Levenshtein
from safetensors.numpy import load_file, save_file
from tiny_documents import CHART, DOCBEE, DOCBEE2, NAMES, VL, picture

import paddle_quant_plugin as pq
from paddle_quant_plugin import QuantizationError
from paddle_quant_plugin.kernels.interface import Stack
from paddle_quant_plugin.nn.fused import fusion
from paddle_quant_plugin.workflows.data import Purpose
from paddle_quant_plugin.workflows.documents.crops import CropReader

SHAPES = [(56, 56), (28, 300), (150, 84), (90, 130)]
QUICK = {"calib_samples": 3, "eval_samples": 2, "calib_seqlen": 48, "eval_seqlen": 48}
QUICK_FLAGS = [word for name, value in QUICK.items() for word in (f"--{name.replace('_', '-')}", value)]
UNCHECKED = ("--algorithm", "rtn", "--no-verify")


@pytest.fixture(autouse=True)
def offline(no_network, tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_QUANT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def slow_paths(monkeypatch):
    """Why any call ran layer by layer. A test that expects some clears the list."""
    obstacles = []
    monkeypatch.setattr(fusion, "warn_of_slow_path", obstacles.append)
    yield obstacles
    assert not obstacles


@pytest.fixture
def vl(tmp_path):
    return tiny_documents.write(tmp_path / "vl", VL)


@pytest.fixture
def result(cli, vl, tmp_path):
    cli("quantize", vl, "--scheme", "w8a16", *UNCHECKED, "--work-dir", tmp_path / "result")
    return tmp_path / "result"


@pytest.fixture
def steps(monkeypatch):
    """How many sequences each step of decoding served."""
    counts = []
    step = Stack.step
    monkeypatch.setattr(Stack, "step", lambda self, job: counts.append(len(job.caches)) or step(self, job))
    return counts


def predictor_of(folder, name=VL, **options):
    return paddlex.create_predictor(name, model_dir=str(folder), **options)


def requests(shapes=SHAPES):
    return [{"image": picture(*shape, seed), "query": "OCR:" + "a" * seed} for seed, shape in enumerate(shapes)]


def read(predictor, crops, tokens=12, **options):
    return [each["result"] for each in predictor(crops, max_new_tokens=tokens, **options)]


def logits_of(predictor, request):
    model = predictor.infer
    with paddle.no_grad():
        return model(**model.prepare_inputs_for_generation(**predictor.processor.preprocess([request])))[0].numpy()


def with_its_weights(float_predictor, quantized):
    """The host's own model, given the rounded weights. Only the rounding of activations then tells them apart."""
    layers = dict(quantized.named_sublayers())
    with pytest.warns(UserWarning, match="float copy"):
        for name, layer in float_predictor.infer.named_sublayers():
            if hasattr(layers.get(name), "qweight"):
                layer.weight.set_value(layers[name].weight.numpy())
    return float_predictor


def assert_close(ours, exact, most_error, shapes=SHAPES):
    for request in requests(shapes):
        assert pictures.error(logits_of(ours, request), logits_of(exact, request)) < most_error


@pytest.mark.parametrize("name", NAMES)
def test_a_folder_computes_what_the_host_does_with_its_weights(cli, tmp_path, name):
    source = tiny_documents.write(tmp_path / "float", name)
    cli("quantize", source, "--scheme", "w8a16", *UNCHECKED, "--work-dir", tmp_path / "out")
    ours = predictor_of(tmp_path / "out", name)
    exact = predictor_of(source, name)
    shapes = SHAPES[:1] if name == CHART else SHAPES
    assert_close(ours, exact, 0.05, shapes)

    exact = with_its_weights(exact, ours.infer)
    assert_close(ours, exact, 1e-3, shapes)
    for request in requests(shapes):
        inputs = exact.processor.preprocess([request])
        ids, scores = ours.infer.generate(inputs, max_new_tokens=24)
        exact_ids, exact_scores = exact.infer.generate(inputs, max_new_tokens=24)
        assert ids.tolist() == exact_ids.tolist() and len(set(ids[0].tolist())) > 1
        np.testing.assert_allclose(scores, exact_scores, rtol=1e-3)
    assert read(ours, requests(shapes)) == read(exact, requests(shapes))


@pytest.mark.parametrize("name", NAMES)
def test_each_model_is_calibrated_and_proved_on_the_built_in_pages(cli, tmp_path, name):
    source = tiny_documents.write(tmp_path / "float", name)
    report = cli("quantize", source, *QUICK_FLAGS, "--work-dir", tmp_path / "out", "--json").json
    assert report["runtime"]["path"] == "fused" and report["calibration"]["samples"] == 3
    assert report["fidelity"]["data"] == "the built-in pages" and 0 < report["fidelity"]["kl"] < 0.01
    assert report["speed"]["tokens_per_second"] > 0 and report["size"]["ratio"] < 0.7
    assert_close(predictor_of(tmp_path / "out", name), predictor_of(source, name), 0.08, SHAPES[:1])


def test_no_built_in_page_both_calibrates_and_evaluates():
    reader = CropReader(pq.Recipe(), SimpleNamespace(query="OCR:", reads_whole_images=True))
    calibration, evaluation = (
        {crop.load()["image"].tobytes() for crop in reader.read(purpose, 100)}
        for purpose in (Purpose.CALIBRATION, Purpose.EVALUATION)
    )
    assert calibration and evaluation and calibration.isdisjoint(evaluation)


@pytest.mark.parametrize("changes", [{"num_key_value_heads": 4}, {"use_bias": True}, {"num_key_value_heads": 1}])
@pytest.mark.parametrize("scheme", ["w8a8", "w4a16+kvint8"])
def test_folded_scales_leave_the_model_as_it_was(tmp_path, scheme, changes):
    """With as many key heads as query heads, the host reads the joined projection in another order."""
    source = tiny_documents.write(tmp_path / "float", VL, changes, dtype=ml_dtypes.bfloat16)
    ours = predictor_of(source, quantize={"scheme": scheme, "bits": {"*": 8}} | QUICK)
    assert_close(ours, predictor_of(source), 0.06)


def test_four_bits_are_for_the_decoders_blocks_and_unused_layers_are_never_built(cli, vl, tmp_path):
    flags = "--scheme", "w4a16", *UNCHECKED
    report = cli("quantize", vl, *flags, "--work-dir", tmp_path / "out", "--json").json
    narrow = {name for name, layer in report["per_layer"].items() if layer["bits"] == 4}
    assert narrow == {name for name in report["per_layer"] if name.startswith("model.layers.")} and len(narrow) == 8
    model = predictor_of(tmp_path / "out").infer
    names = [*model.state_dict(), *load_file(tmp_path / "out/model.safetensors")]
    assert not [name for name in names if "packing" in name or ".head." in name]
    assert not any(isinstance(layer, paddle.nn.Linear) for layer in model.sublayers())


@pytest.mark.parametrize(("flags", "groups"), [((), 3), (("--scheme", "w4a16"), 3), (("--group-size", -1), 1)])
def test_the_towers_weights_have_a_scale_for_each_64_inputs(cli, vl, tmp_path, flags, groups):
    cli("quantize", vl, *flags, *UNCHECKED, "--work-dir", tmp_path / "out")
    scales = load_file(tmp_path / "out/model.safetensors")["visual.vision_model.encoder.layers.0.mlp.fc1.weight@scales"]
    assert scales.size == groups * 112


def test_the_proof_is_what_the_two_predictors_give(cli, vl, tmp_path):
    crop = picture(336, 336)
    Image.fromarray(crop).save(tmp_path / "crop.png")
    (tmp_path / "crops.txt").write_text("crop.png")
    flags = "--scheme", "w4a16", "--algorithm", "rtn", "--eval", tmp_path / "crops.txt", "--eval-seqlen", 120
    fidelity = cli("quantize", vl, *flags, "--work-dir", tmp_path / "out", "--json").json["fidelity"]

    request = {"image": crop[..., ::-1].copy(), "query": "OCR:"}
    exact = predictor_of(vl)
    ours = predictor_of(tmp_path / "out")
    (exact_text,) = read(exact, [request], 30)
    (our_text,) = read(ours, [request], 30)
    (example,) = fidelity["examples"]
    assert (example["float"], example["quantized"]) == (exact_text, our_text) and exact_text != our_text
    assert fidelity["edit_distance"] == pytest.approx(Levenshtein.normalized_distance(exact_text, our_text))

    inputs = exact.processor.preprocess([request])
    written, _ = exact.infer.generate(inputs, max_new_tokens=30)
    inputs["input_ids"] = paddle.concat([inputs["input_ids"], written], 1)
    inputs["attention_mask"] = paddle.ones_like(inputs["input_ids"])
    expected, actual = (
        paddle.nn.functional.log_softmax(model(**model.prepare_inputs_for_generation(**inputs))[0][0, -31:-1])
        for model in (exact.infer, ours.infer)
    )
    assert fidelity["kl"] == pytest.approx((expected.exp() * (expected - actual)).sum(1).mean().item(), rel=0.05)


def test_the_command_works_in_a_process_that_has_imported_no_document_model(vl, tmp_path):
    command = [sys.executable, "-m", "paddle_quant_plugin", "quantize", vl, *UNCHECKED, "--work-dir", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]


def test_calibration_on_the_users_pages_beats_rounding(cli, vl, tmp_path):
    (tmp_path / "pages").mkdir()
    for number in range(8):
        Image.fromarray(picture(500, 900, number)).save(tmp_path / f"pages/{number}.png")
    flags = "--scheme", "w4a16", "--calib", tmp_path / "pages", "--calib-samples", 6, "--eval-samples", 2, "--json"
    flags += "--calib-seqlen", 256, "--eval-seqlen", 256
    calibrated = cli("quantize", vl, *flags, "--work-dir", tmp_path / "calibrated").json["fidelity"]
    assert calibrated["data"].endswith("pages, held out") and "rows" in calibrated["examples"][0]["input"]

    cli("quantize", vl, "--scheme", "w4a16", *UNCHECKED, "--work-dir", tmp_path / "rounded")
    again = "--eval", tmp_path / "pages", "--eval-samples", 4, "--eval-seqlen", 128, "--json"
    kl = {name: cli("eval", tmp_path / name, *again).json["fidelity"]["kl"] for name in ("calibrated", "rounded")}
    assert kl["calibrated"] < 0.8 * kl["rounded"]


def test_static_scales_and_a_budget(cli, vl, tmp_path):
    static = "--scheme", "w8a8+kvint8", "--static-activations", "--static-kv"
    report = cli("quantize", vl, *static, *QUICK_FLAGS, "--work-dir", tmp_path / "static", "--json").json
    assert report["kv_cache"] == {"static": 2} and report["fidelity"]["kl"] < 0.02
    command = "quantize", vl, "--scheme", "w4a16", *QUICK_FLAGS, "--overwrite", "--work-dir", tmp_path / "out", "--json"
    smallest = cli(*command, "--max-drop", 50).json
    assert smallest["budget"]["met"] and not smallest["budget"]["raised"]
    larger = cli(*command, "--max-size", "1.3MB").json
    assert larger["budget"]["raised"] and larger["fidelity"]["kl"] < smallest["fidelity"]["kl"]


@pytest.mark.parametrize(("name", "scheme"), [(VL, "w8a8"), (VL, "w4a16+kvint8"), (DOCBEE, "w8a8"), (DOCBEE2, "w8a8")])
def test_crops_decode_together_into_the_text_of_each_alone(cli, tmp_path, steps, name, scheme):
    source = tiny_documents.write(tmp_path / "float", name)
    cli("quantize", source, "--scheme", scheme, *UNCHECKED, "--work-dir", tmp_path / "out")
    predictor = predictor_of(tmp_path / "out", name)
    predictor.infer.generation_config.eos_token_id = list(range(300, 320))  # so that they end at unlike times
    crops = requests(SHAPES * 3)
    alone = [read(predictor, [crop], 300)[0] for crop in crops]
    assert set(steps) == {1} and len(set(map(len, alone))) > 2

    results = list(predictor(crops, max_new_tokens=300))
    assert [each["result"] for each in results] == alone and max(steps) == 8
    assert [each["query"] for each in results] == [crop["query"] for crop in crops]


@pytest.mark.parametrize(
    ("given", "expected"), [({}, 8), ({"batch_size": -1}, 8), ({"batch_size": 3}, 3), ({"batch_size": 1}, 1)]
)
def test_a_batch_size_is_how_many_crops_decode_together(result, steps, capfd, given, expected):
    read(predictor_of(result, **given), requests(SHAPES * 3), 3)
    assert max(steps) == expected and "only supports batch size" not in capfd.readouterr().err


def test_a_float_predictor_is_left_as_it_was(vl, steps):
    predictor = predictor_of(vl, batch_size=4)
    assert predictor.batch_sampler.batch_size == 1 and len(read(predictor, requests(), 2)) == 4 and not steps


def test_a_bad_crop_raises_after_the_results_before_it(result):
    predictor = predictor_of(result)
    crops = requests()
    results = predictor([*crops[:2], {"image": picture(28, 9000), "query": "OCR:"}, crops[2]], max_new_tokens=12)
    assert [next(results)["result"] for _ in range(2)] == read(predictor, crops[:2])
    with pytest.raises(ValueError, match="aspect ratio"):
        next(results)


def test_input_past_the_models_limits_raises(cli, result, tmp_path):
    predictor = predictor_of(result)
    (crop,) = requests(SHAPES[:1])
    with pytest.raises(ValueError, match="past the model's limit of 2048"):
        read(predictor, [crop | {"query": "a" * 3000}])
    predictor.infer.generation_config.eos_token_id = -1
    with pytest.raises(ValueError, match="2049 tokens is past"):
        read(predictor, [crop | {"query": "a" * 2000}], 100)

    roomy = tiny_documents.write(tmp_path / "roomy", VL, {"max_position_embeddings": 131072})
    predictor = predictor_of(roomy, quantize={"algorithm": "rtn"} | QUICK)
    with pytest.raises(ValueError, match="patches is past the model's limit of 32768"):
        read(predictor, [crop], min_pixels=7_000_000, max_pixels=8_000_000)
    assert read(predictor, [crop])


def test_a_crop_that_fills_the_context_costs_the_others_nothing(result):
    predictor = predictor_of(result)
    predictor.infer.generation_config.eos_token_id = -1
    (crop,) = requests(SHAPES[:1])
    results = predictor([crop, crop | {"query": "a" * 2000}], max_new_tokens=100)
    assert [next(results)["result"]] == read(predictor, [crop], 100)
    with pytest.raises(ValueError, match="2049 tokens is past"):
        next(results)


def test_importing_paddlenlp_leaves_a_float_embedding_fused(cli, vl, tmp_path, steps):
    import paddlenlp.transformers  # noqa: F401  (it patches Paddle's Embedding)

    cli("quantize", vl, "--scheme", "kvint8", "--no-verify", "--work-dir", tmp_path / "out")
    read(predictor_of(tmp_path / "out"), requests(), 3)
    assert max(steps) == len(SHAPES)


def test_a_layer_is_not_called_float_for_a_table_of_its_own(cli, tmp_path):
    source = tiny_documents.write(tmp_path / "float", CHART)
    report = cli("quantize", source, *UNCHECKED, "--work-dir", tmp_path / "out", "--json").json
    attention = "model.vision_tower.layers.0.attn"
    assert "only its own" in report["float_layers"][attention] and f"{attention}.qkv" in report["per_layer"]


def test_blank_pages_are_called_so(refused, vl, tmp_path):
    (tmp_path / "pages").mkdir()
    for number in range(4):
        Image.new("RGB", (900, 1200 + number), "white").save(tmp_path / f"pages/{number}.png")
    assert "are blank" in refused("quantize", vl, "--calib", tmp_path / "pages", "--work-dir", tmp_path / "out")


def test_threads_share_a_predictor(result):
    predictor = predictor_of(result)
    crops = requests()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda crop: read(predictor, [crop, crop], 40)[1], crops)) == read(predictor, crops, 40)


@pytest.mark.parametrize("name", NAMES)
def test_a_loaded_model_is_quantized_into_the_same_thing(cli, tmp_path, steps, name):
    source = tiny_documents.write(tmp_path / "float", name)
    cli("quantize", source, "--scheme", "w8a8+kvint8", *UNCHECKED, "--work-dir", tmp_path / "out")
    predictor = predictor_of(source, name)
    predictor.infer = pq.quantize(predictor.infer, "w8a8+kvint8")
    texts = read(predictor, requests(SHAPES[:2]))
    assert max(steps) == 2 and texts == read(predictor_of(tmp_path / "out", name), requests(SHAPES[:2]))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("scheme", ["w8a16", "w8a16+kvint8"])
def test_a_hook_in_a_block_runs_and_the_text_stays(tmp_path, slow_paths, name, scheme):
    predictor = predictor_of(tiny_documents.write(tmp_path / "float", name), name)
    predictor.infer = pq.quantize(predictor.infer, scheme)
    crops = requests(SHAPES[:1])
    fused = read(predictor, crops, 4)
    calls = []
    for path, layer in predictor.infer.named_sublayers():
        if path.endswith(("layers.1.mlp.down_proj", "layers.1.mlp.fc2")):
            layer.register_forward_post_hook(lambda *args: calls.append(1))
    assert read(predictor, crops, 4) == fused and len(calls) == 4 + (name == VL)
    assert set(slow_paths) == {"a layer has forward hooks"}
    slow_paths.clear()


def test_the_hosts_own_loop_and_its_options(tmp_path):
    source = tiny_documents.write(tmp_path / "float", DOCBEE2)
    ours = predictor_of(source, DOCBEE2)
    ours.infer = pq.quantize(ours.infer, "w8a16")
    exact = with_its_weights(predictor_of(source, DOCBEE2), ours.infer)
    inputs = exact.processor.preprocess(requests(SHAPES[2:3]))
    sampling = {"decode_strategy": "sampling", "top_k": 5, "min_tokens_to_keep": 2}  # only the host's loop takes that
    for options in (sampling, {"repetition_penalty": 3.0}, {"trunc_input": False}):
        outputs = []
        for model in (ours.infer, exact.infer):
            paddle.seed(0)
            ids, _ = GenerationMixin.generate(model, **inputs, **{"max_new_tokens": 8, "use_cache": True} | options)
            outputs.append(ids.tolist())
        assert outputs[0] == outputs[1]


def test_a_loaded_model_calibrates_on_its_own_batches(vl):
    exact = predictor_of(vl)
    batches = [
        dict(exact.infer.prepare_inputs_for_generation(**exact.processor.preprocess([crop]))) for crop in requests()
    ]
    ours = predictor_of(vl, quantize={"scheme": "w8a8", "calib": batches})
    assert_close(ours, exact, 0.08)
    with pytest.raises(QuantizationError, match="Static KV scales"):
        pq.quantize(exact.infer, "w8a8+kvint8", batches, static_kv=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_loaded_model_calibrates_on_what_its_processor_gives(tmp_path, name):
    source = tiny_documents.write(tmp_path / "float", name)
    ours = predictor_of(source, name)
    ours.infer = pq.quantize(ours.infer, "w8a8", [ours.processor.preprocess([crop]) for crop in requests(SHAPES[:2])])
    assert_close(ours, predictor_of(source, name), 0.08, SHAPES[:1])


def test_the_decoder_and_the_tower_are_fused_on_their_own(vl, monkeypatch):
    config = predictor_of(vl).infer.config
    positions = paddle.to_tensor(np.random.default_rng(0).integers(500, size=(3, 1, 20)))
    text = {"input_ids": paddle.arange(20)[None], "position_ids": positions, "attention_mask": paddle.ones([1, 20])}
    image = {"pixel_values": paddle.randn([1, 24, 3, 14, 14]), "position_ids": paddle.arange(24)}
    image |= {"image_grid_thw": [(1, 2, 4), (2, 4, 2)], "interpolate_pos_encoding": True}
    passes = []
    run = Stack.run
    monkeypatch.setattr(Stack, "run", lambda self, job: passes.append(len(self.blocks)) or run(self, job))
    config.vision_config.vision_use_head = False
    vision_encoder = SiglipVisionModel(config.vision_config)
    for model, inputs in (
        (Ernie4_5Model(config), text),
        (vision_encoder, image),
        (vision_encoder, image | {"use_rope": True}),
    ):
        tiny_documents.randomize(model)
        model.eval()
        quantized = pq.quantize(model, "w8a16")
        passes.clear()
        assert pictures.error(quantized(**inputs)[0].numpy(), model(**inputs)[0].numpy()) < 0.03 and passes == [2]


def test_quantize_is_cached_and_builds_no_float_model(vl, tmp_path, caplog, monkeypatch):
    from paddlex.inference.models.common.transformers.transformers import PretrainedModel

    monkeypatch.setattr(PretrainedModel, "_load_pretrained_model", None)
    recipe = {"scheme": "w8a8"} | QUICK
    first = read(paddlex.create_model(VL, str(vl), quantize=recipe).predict, requests())
    assert "Quantizing to w8a8, once" in caplog.text and "built-in pages" in caplog.text
    caplog.clear()
    assert read(paddlex.create_model(VL, str(vl), quantize=recipe).predict, requests()) == first
    assert "Quantizing" not in caplog.text

    (weights,) = (tmp_path / "cache").glob("*/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    assert read(predictor_of(vl, quantize=recipe), requests()) == first and "once" in caplog.text
    (vl / "generation_config.json").write_text('{"eos_token_id": 3}')
    assert predictor_of(vl, quantize=recipe).infer.generation_config.eos_token_id == 3


def test_calib_may_be_what_the_predictor_takes(vl, tmp_path):
    predictor_of(vl, quantize={"calib": requests(), "eval_seqlen": 32, "calib_seqlen": 32})
    (report,) = (tmp_path / "cache").glob("*/report.json")
    assert json.loads(report.read_text())["fidelity"]["data"] == "YOUR_DATA, held out"


def test_a_result_in_several_files_loads(cli, vl, result, tmp_path, monkeypatch):
    from paddle_quant_plugin.workflows.dynamic.building import write_folder

    monkeypatch.setattr(write_folder, "__defaults__", (200_000,))
    cli("quantize", vl, "--scheme", "w8a16", *UNCHECKED, "--work-dir", tmp_path / "shards")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    assert read(predictor_of(tmp_path / "shards"), requests()) == read(predictor_of(result), requests())
    next((tmp_path / "shards").glob("model-*")).unlink()
    with pytest.raises(QuantizationError, match="is missing"):
        predictor_of(tmp_path / "shards")


STOCK = """
import sys
import paddlex

for name, folder in zip(sys.argv[1::2], sys.argv[2::2]):
    try:
        paddlex.create_model(name, folder)
    except Exception as error:
        print("refused", "paddle-quant-plugin" in repr(error))
"""


def test_without_the_plugin_a_result_does_not_load(cli, tmp_path):
    arguments = []
    for name in NAMES:
        cli("quantize", tiny_documents.write(tmp_path / name, name), *UNCHECKED, "--work-dir", tmp_path / f"{name}-q")
        arguments += [name, tmp_path / f"{name}-q"]
    environment = os.environ | {"PADDLE_QUANT_DISABLE": "1"}
    ran = subprocess.run([sys.executable, "-c", STOCK, *arguments], env=environment, capture_output=True, text=True)
    assert ran.stdout.splitlines() == ["refused True"] * len(NAMES), ran.stderr[-2000:]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_changed_result_is_refused(result):
    (result / "config.json").write_bytes((result / "config.json").read_bytes().replace(b"\n", b"\r\n"))
    assert read(predictor_of(result), requests(SHAPES[:1]))
    with pytest.raises(QuantizationError, match="already quantized"):
        predictor_of(result, quantize="w8a8")
    edit_config(result, rope_theta=10)
    with pytest.raises(QuantizationError, match="rope_theta"):
        predictor_of(result)


def drop_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.self_attn.k_proj.weight"]
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit_config(folder, num_hidden_layers=1), "holds model.layers.1"),
        (lambda folder: edit_config(folder, intermediate_size=64), "does not fit"),
        (lambda folder: edit_config(folder, hidden_size="wide"), "cannot build"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "awq"}), "already quantized"),
        (drop_tensor, "no tensor for model.layers.1.self_attn.qkv_proj.weight"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"version https://git-lfs"), "damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no weights"),
        (lambda folder: (folder / "tokenizer.model").unlink(), "tokenizer"),
        (lambda folder: (folder / "generation_config.json").write_text("{"), "generation_config.json"),
    ],
)
def test_a_damaged_source_is_refused_with_its_cause(refused, vl, tmp_path, damage, cause):
    damage(vl)
    assert cause in refused("quantize", vl, *UNCHECKED, "--work-dir", tmp_path / "out")


def test_the_other_verbs(cli, refused, vl, result, tmp_path):
    assert cli("inspect", result, "--json").json["runtime"]["path"] == "fused"
    assert not cli("eval", result, "--eval-samples", 1, "--eval-seqlen", 16, "--json").json["notes"]
    assert "reads pictures" in refused("generate", result, "hello")
    assert "document model" in refused("export", result, "--format", "onnx", "--work-dir", tmp_path / "onnx")
    assert "qat trains language models" in refused("qat", vl, "--work-dir", tmp_path / "trained")
    assert "already quantized" in refused("quantize", result, "--work-dir", tmp_path / "again")
