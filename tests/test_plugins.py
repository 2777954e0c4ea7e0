"""A plugin's additions are really used. tests/hosts covers the discovery of installed and broken ones."""

import ast
import copy
from pathlib import Path

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny
from internals import path_of
from plugged import EXAMPLE, Witness, example_plugin, installed, offering

import paddle_quant_plugin as pq

ELECTRA = {
    "name": "electra",
    "blocks": "encoder.layers",
    "embedding": "embeddings",
    "attention_norm": "norm1",
    "mlp_norm": "norm2",
    "output": "self_attn.out_proj",
    "up": (("linear1",),),
    "down": "linear2",
    "causal": False,
}


def test_an_algorithm():
    def unit_range(problem):
        ones = np.ones((1, problem.weight.shape[1]), np.float32)
        return problem.grid(-127 * ones, 127 * ones)

    negate = pq.Algorithm("negate", clip=unit_range, round=lambda problem, grid: problem.rounded(-problem.weight, grid))
    layer = paddle.nn.Linear(2, 1)
    layer.weight.set_value(np.array([[2.2], [5]], np.float32))
    with installed(offering("algorithms", negate)):
        small = pq.quantize(layer, "w8a16", [paddle.eye(2)], algorithm="negate")
    assert small(paddle.ones([2])).item() == pytest.approx(-7, abs=1e-3)


def test_the_notes_of_a_scale_search_reach_the_user(caplog):
    def rescale(problem):
        problem.notes.append("found nothing to scale")
        return np.ones(len(problem.weight), np.float32)

    with installed(offering("algorithms", pq.Algorithm("idle", rescale=rescale))):
        pq.quantize(tiny.build("llama"), "w8a16", [tiny.ids()], algorithm="idle")
    assert "llama.layers.1.mlp.down_proj: found nothing to scale" in caplog.text


def test_an_observer():
    with installed(offering("observers", pq.Observer("double", lambda observed: 2 * observed.sample_peaks.max()))):
        options = {"calib": [paddle.ones([3, 2])], "static_activations": True, "observer": "double"}
        assert pq.quantize(paddle.nn.Linear(2, 1), **options).step == pytest.approx(2 / 127)


def test_kernels_get_only_quantized_matrices():
    kernels = pq.Kernels("exact", 99, lambda matrix, rows: rows @ matrix.unpack().dequantize())
    exact = tiny.build("mistral")
    with installed(offering("kernels", kernels)):
        model = pq.quantize(exact, calib=[tiny.ids(8, 64)], eval=[tiny.ids(seed=2)], max_drop=50, exclude="lm_head")
        assert path_of(model) == ("layer-by-layer", "the exact kernels have no fused block")
        assert tiny.error(tiny.output(model), tiny.output(exact)) < 0.03


def test_a_fused_description_is_used(cli, tmp_path):
    source = tiny.save(tiny.build("electra"), tmp_path / "source")
    with installed(offering("architectures", pq.Architecture(**ELECTRA, pre_norm=False))):
        report = cli("quantize", source, "--calib-samples", 4, "--work-dir", tmp_path / "out", "--json").json
    assert report["runtime"]["path"] == "fused"
    assert report["fidelity"]["kl"] < 1e-3


@pytest.mark.parametrize("entrance", ["quantize", "from_pretrained", "no-verify"])
def test_a_wrong_fused_description_is_caught_on_every_entrance(cli, tmp_path, caplog, entrance):
    exact = tiny.build("electra")
    source = str(tiny.save(exact, tmp_path / "source"))
    calib = [tiny.ids(8, 64, seed=5)]
    with installed(offering("architectures", pq.Architecture(**ELECTRA, pre_norm=True))):
        if entrance == "quantize":
            model = pq.quantize(exact, "w8a8", calib)
        elif entrance == "from_pretrained":
            model = type(exact).from_pretrained(source, quantize={"calib": calib})
        else:
            cli("quantize", source, "--calib-samples", 8, "--no-verify", "--work-dir", tmp_path / "out")
            model = type(exact).from_pretrained(str(tmp_path / "out"))
        reason = "the fused block of the electra table differs from the model's own"
        assert path_of(model) == ("layer-by-layer", reason)
    assert reason in caplog.text
    assert tiny.error(tiny.output(model), tiny.output(exact)) < 0.05


def test_the_example_uses_public_names_alone():
    nodes = list(ast.walk(ast.parse(EXAMPLE.read_text())))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) for alias in node.names}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    modules = imported | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if "paddle_quant" in name} == {"paddle_quant_plugin"}
    assert {node.attr for node in attributes if ast.unparse(node.value) == "pq"} <= set(pq.__all__)
    assert not [node.attr for node in attributes if node.attr.startswith("_")]


def gptj():
    config = zoo.GPTJConfig(vocab_size=tiny.VOCABULARY, n_embd=64, n_layer=2, n_head=4, rotary_dim=8, pad_token_id=0)
    model = tiny.randomized(zoo.GPTJForCausalLM(config))
    for block in model.transformer.h:  # salient channels, as trained models have
        block.ln_1.weight.set_value(np.where(np.arange(64) % 16, 0.3, 4).astype("f"))
    return model


def test_the_examples_family_gets_awq_whose_folds_leave_the_float_logits_unchanged(caplog):
    exact = gptj()
    calib = [tiny.ids(8, 64, seed=5)]
    held_out = tiny.ids(16, 60)
    expected = tiny.output(exact, held_out)
    error_without_table = tiny.error(tiny.output(pq.quantize(exact, "w4a16", calib), held_out), expected)
    assert "scale search of awq was skipped" in caplog.text
    caplog.clear()

    witness = Witness()
    with installed(example_plugin(), witness.plugin):
        error = tiny.error(tiny.output(pq.quantize(exact, "w4a16", calib), held_out), expected)
        with_table = pq.quantize(exact, "w4a16", calib, algorithm="awq+witness")
    assert "skipped" not in caplog.text
    assert error < 0.9 * error_without_table

    folded = copy.deepcopy(exact)
    changed = witness.unrounded(folded, with_table)
    assert {
        "transformer.h.1.ln_1.bias",
        "transformer.h.1.mlp.fc_in.weight",
        "transformer.h.0.attn.out_proj.weight",
    } <= changed
    assert tiny.error(tiny.output(folded, held_out), expected) < 1e-5


def test_the_examples_format_holds_the_whole_model(cli, tmp_path):
    exact = gptj()
    source = tiny.save(exact, tmp_path / "source", safe_serialization=False)
    with installed(example_plugin()):
        options = "--scheme", "w4-trimmed", "--group-size", 48, "--exclude", "fc_out", "--calib-samples", 4
        cli("quantize", source, *options, "--no-verify", "--work-dir", tmp_path / "small")
        report = cli("export", tmp_path / "small", "--format", "npz", "--work-dir", tmp_path / "npz", "--json").json
        quantized = type(exact).from_pretrained(str(tmp_path / "small"))
    assert report["bytes"] == (tmp_path / "npz/model.npz").stat().st_size

    archive = dict(np.load(tmp_path / "npz/model.npz"))
    restored = gptj()
    for name, tensor in restored.named_parameters():
        layer = name.removesuffix(".weight")
        if f"{layer}.codes" in archive:
            group = np.arange(len(archive[f"{layer}.codes"])) // archive[f"{layer}.group_length"]
            values = (archive[f"{layer}.codes"].astype("f") - archive[f"{layer}.zeros"][group]) * archive[
                f"{layer}.scales"
            ][group]
        else:
            values = archive[name if name in archive else layer]
        tensor.set_value(np.ascontiguousarray(values.T if layer.endswith("wte") else values))
    distance = tiny.error(tiny.output(restored), tiny.output(quantized))
    assert distance < 0.3 * tiny.error(tiny.output(quantized), tiny.output(exact))


def test_an_exporter_cannot_change_the_model_through_its_view(tmp_path):
    def vandalize(job):
        view = job.quantized
        view.tensors["llama.norm.weight"][:] = 0
        view.layers["llama.layers.0.mlp.up_proj"].weight().codes[:] = 0
        with pytest.raises(TypeError):
            view.config["hidden_size"] = 1
        return {
            "tied": view.layers["lm_head"].tied_to,
            "cache": sorted(view.kv_cache),
            "heads": view.config["head_dim"],
        }

    model = pq.quantize(tiny.build("llama"), "w8a8+kvint8")
    expected = tiny.output(model)
    with installed(offering("exporters", pq.Exporter("vandal", vandalize))):
        report = pq.export(model, tmp_path / "out", "vandal")
    assert report["tied"] == "llama.embed_tokens"
    assert report["cache"] == ["llama.layers.0.self_attn", "llama.layers.1.self_attn"]
    assert report["heads"] == 16
    np.testing.assert_array_equal(tiny.output(model), expected)


def test_type_checkers_see_each_public_name_where_it_is_loaded_from():
    tree = ast.parse(Path(pq.__file__).read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.level]
    typed = {alias.asname: node.module for node in imports for alias in node.names}
    assert typed == {name: module for module, names in pq._MODULES.items() for name in names}
