"""Calibration through a model's own layers: with a table, with none, and where its blocks cannot be streamed."""

import copy
import signal

import numpy as np
import paddle
import pictures
import pytest
import tiny
from internals import path_of
from paddle import nn
from plugged import Witness, installed, offering, with_table

import paddle_quant_plugin as pq
from paddle_quant_plugin import plugins
from paddle_quant_plugin.architectures.paddlenlp import ARCHITECTURES
from paddle_quant_plugin.architectures.tables import table_inputs
from paddle_quant_plugin.calibration import stream
from paddle_quant_plugin.checkpoints.float_model import FloatModel

CALIB = [tiny.ids(8, 100, seed) for seed in (5, 6)]
WIDTH = 32


def without_fused_description(family):
    table = plugins.registry("architectures")[family.removesuffix("-fused")]
    bare = pq.Architecture(
        name=table.name, blocks=table.blocks, inputs=table_inputs(table), norm_offset=table.norm_offset
    )
    return with_table(bare)


def random_scales():
    random = np.random.default_rng(0)
    return offering("algorithms", pq.Algorithm("shake", lambda problem: random.uniform(0.3, 3, len(problem.weight))))


@pytest.mark.parametrize("stream", ["fused", "host"])
@pytest.mark.parametrize("family", tiny.DECODERS + tiny.ENCODERS)
def test_any_scales_fold_without_changing_the_float_outputs(family, stream):
    exact = tiny.build(family)
    expected = tiny.output(exact)
    witness = Witness()
    with installed(witness.plugin, random_scales()):
        if stream == "host":
            with without_fused_description(family):
                quantized = pq.quantize(exact, "w8a16", CALIB, algorithm="shake+witness")
        else:
            quantized = pq.quantize(exact, "w8a16", CALIB, algorithm="shake+witness")
    changed = witness.unrounded(exact, quantized)
    assert any("norm" in name for name in changed) == (family in tiny.DECODERS)
    assert any(name.endswith(("o_proj.weight", "out_proj.weight")) for name in changed)
    passes_scales = family not in ("gpt", "bert", "roberta", "distilbert")  # these have a GELU and no gate
    assert any(name.endswith(("down_proj.weight", "linear2.weight")) for name in changed) == passes_scales
    np.testing.assert_allclose(tiny.output(exact), expected, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen2-fused", "gemma", "gpt", "bert"])
def test_the_hosts_layers_reach_what_the_fused_block_does(family):
    exact = tiny.build(family)
    held_out = tiny.ids(16, 60)
    fused = pq.quantize(exact, "w4a16", CALIB)
    with without_fused_description(family):
        unfused = pq.quantize(exact, "w4a16", CALIB)
        assert path_of(unfused) == ("layer-by-layer", f"the {exact.config.model_type} table has no fused description")
    errors = [tiny.error(tiny.output(model, held_out), tiny.output(exact, held_out)) for model in (fused, unfused)]
    assert errors[1] == pytest.approx(errors[0], rel=0.12)


class Mixer(nn.Layer):
    """A block with five inputs, which takes a second tensor and returns a pair."""

    def __init__(self):
        super().__init__()
        self.norm, self.context_norm, self.last_norm = (nn.LayerNorm(WIDTH) for _ in range(3))
        self.query, self.gate, self.context, self.mix, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(6))

    def forward(self, x, context):
        normed = self.norm(x)
        x = x + self.mix(nn.functional.sigmoid(self.gate(normed)) * self.query(normed))
        x = x + self.context(input=self.context_norm(context))
        return x + self.down(nn.functional.relu(self.up(self.last_norm(x)))), None


class Tower(nn.Layer):
    """Its blocks are joined by arithmetic, a late one reads an early one's output, and its head runs twice."""

    def __init__(self, depth=4):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.LayerList([Mixer() for _ in range(depth)])
        self.head = nn.Linear(WIDTH, 8)

    def forward(self, x):
        outputs = [self.stem(x)]
        for block in self.blocks:
            context = outputs[1] if block is self.blocks[-1] else x
            outputs.append(0.5 * block(outputs[-1], context=context)[0])
        return self.head(outputs[-1]) + self.head(outputs[-2])


MIXER_INPUTS = {
    "tokens": pq.BlockInput(("query", "gate"), "norm"),
    "mixed": pq.BlockInput(("mix",), "query"),
    "context": pq.BlockInput(("context",), "context_norm"),
    "MLP": pq.BlockInput(("up",), "last_norm"),
    "inner": pq.BlockInput(("down",), "up"),
}
BATCHES = [pictures.noise(4, 24, WIDTH, seed=seed) for seed in range(3)]


def output(model):
    return model(paddle.to_tensor(BATCHES[0])).numpy()


def test_a_block_has_any_number_of_named_inputs(caplog):
    exact = pictures.randomized(Tower())
    expected = output(exact)
    witness = Witness()
    table = pq.Architecture(name="Tower", blocks="blocks", inputs=MIXER_INPUTS)
    with installed(witness.plugin, random_scales(), offering("architectures", table)):
        quantized = pq.quantize(exact, "w8a16", BATCHES, algorithm="shake+witness")
    changed = {name.split(".")[2] for name in witness.unrounded(exact, quantized) if name.startswith("blocks.2.")}
    assert changed == {name for name, _ in exact.blocks[2].named_children()}
    assert tiny.error(output(exact), expected) < 1e-5
    assert not caplog.text


def test_a_fold_that_would_change_the_model_is_left_out_and_named(caplog):
    exact = pictures.randomized(Tower())
    expected = output(exact)
    witness = Witness()
    wrong = {"mixed": pq.BlockInput(("mix",), "gate"), "MLP": pq.BlockInput(("up",), "norm")}
    table = pq.Architecture(name="Tower", blocks="blocks", inputs=MIXER_INPUTS | wrong)
    with installed(witness.plugin, random_scales(), offering("architectures", table)):
        quantized = pq.quantize(exact, "w8a16", BATCHES, algorithm="shake+witness")
    assert "blocks.0.context_norm.weight" in witness.unrounded(exact, quantized)
    assert tiny.error(output(exact), expected) < 1e-5
    assert [caplog.text.count(f"The input {name!r} of the Tower table") for name in MIXER_INPUTS] == [0, 1, 0, 1, 0]


def inputs_seen(model, layer):
    rows = []
    hook = layer.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].numpy().reshape(-1, WIDTH)))
    for batch in BATCHES:
        model(paddle.to_tensor(batch))
    hook.remove()
    return np.concatenate(rows)


@pytest.mark.parametrize("memory_budget", ["1GB", "1kB"])
def test_without_a_table_each_block_sees_what_the_quantized_ones_before_it_give(memory_budget):
    exact = pictures.randomized(Tower())
    witness = Witness()
    with installed(witness.plugin):
        quantized = pq.quantize(exact, "w4a16", BATCHES, algorithm="witness", memory_budget=memory_budget)

    hybrid = copy.deepcopy(quantized)
    hybrid.blocks[3] = exact.blocks[3]
    for model, own, solved in (
        (hybrid, hybrid.blocks[3].down, quantized.blocks[3].down),
        (quantized, quantized.head, quantized.head),
    ):
        rows = inputs_seen(model, own)
        problem, _ = witness.problem_of(solved)
        assert problem.tokens == len(rows)
        np.testing.assert_allclose(problem.gram, rows.T @ rows / len(rows), rtol=1e-3, atol=1e-4)
    assert witness.problem_of(quantized.blocks[0].query)[0] is witness.problem_of(quantized.blocks[0].gate)[0]


def test_a_block_runs_as_often_however_deep_the_model_and_few_outputs_are_kept(monkeypatch):
    def cost(depth):
        exact = pictures.randomized(Tower(depth))
        runs, held = [], []
        exact.blocks[0].norm.register_forward_post_hook(lambda *arguments: runs.append(1))
        store = stream.Spill.__setitem__

        def counting(self, key, array):
            store(self, key, array)
            held.append(len(self._entries))

        with monkeypatch.context() as patch:
            patch.setattr(stream.Spill, "__setitem__", counting)
            pq.quantize(exact, "w4a16", BATCHES * 8, algorithm="gptq", memory_budget="10kB", inplace=True)
        return len(runs), max(held)

    assert cost(4) == cost(9)


class Gossip(nn.Layer):
    """Its blocks pass on what they computed through an attribute."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.LayerList([nn.Sequential(nn.Linear(WIDTH, WIDTH)) for _ in range(2)])
        self.log = []
        for block in self.blocks:
            block[0].register_forward_post_hook(self.note)

    def note(self, layer, inputs, output):
        self.log.append(output)

    def forward(self, x):
        self.log.clear()
        for block in self.blocks:
            x = block(x)
        return sum(self.log, x)


def test_blocks_that_do_not_run_apart_are_calibrated_whole_with_a_note(caplog):
    exact = pictures.randomized(Gossip())
    rows = inputs_seen(exact, exact.blocks[1][0])
    witness = Witness()
    with installed(witness.plugin):
        quantized = pq.quantize(exact, "w4a16", BATCHES, algorithm="witness", inplace=True)
    assert "calibrated whole" in caplog.text
    gram = witness.problem_of(quantized.blocks[1][0])[0].gram
    np.testing.assert_allclose(gram, rows.T @ rows / len(rows), rtol=1e-3, atol=1e-4)


class Remembering(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        self.memory = x
        return self.linear(x)


class Recalling(nn.Layer):
    """Reads what a block has left on itself, which a replay of the same batch finds unchanged."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.LayerList([Remembering() for _ in range(2)])
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x + self.blocks[0].memory)


def test_what_a_block_leaves_on_itself_belongs_to_the_batch_in_hand():
    exact = pictures.randomized(Recalling())
    rows = inputs_seen(exact, exact.head)
    witness = Witness()
    with installed(witness.plugin):
        quantized = pq.quantize(exact, "w4a16", BATCHES, algorithm="witness", inplace=True)
    gram = witness.problem_of(quantized.head)[0].gram
    np.testing.assert_allclose(gram, rows.T @ rows / len(rows), rtol=1e-3, atol=1e-4)


class Labelling(nn.Sequential):
    def forward(self, x):
        return super().forward(x).argmax(-1)


def test_a_budget_is_refused_where_no_output_can_be_measured():
    model = Labelling(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    with pytest.raises(pq.QuantizationError, match="no float tensor"):
        pq.quantize(model, "w4a16", BATCHES, eval=[BATCHES[0] * 2], max_drop=1)


def test_a_budget_without_a_tokenizer_asks_for_ids_to_judge_on():
    with pytest.raises(pq.QuantizationError, match="token ids as --eval"):
        pq.quantize(tiny.build("nezha"), "w4a16", CALIB, max_drop=5)


def test_a_checkpoint_without_a_table_never_holds_two_blocks(cli, tmp_path, monkeypatch):
    source = tiny.save(tiny.build("nezha", num_hidden_layers=4), tmp_path / "source")
    monkeypatch.setattr("paddle_quant_plugin.workflows.dynamic.streams.WHOLE_FLOAT_BYTES", 0)
    read, resident = FloatModel.read, []

    def watching(self, name):
        blocks = self.model.nezha.encoder.layer
        resident.append(len({x.ffn.weight.data_ptr() for x in blocks if x.ffn.weight._is_initialized()}))
        return read(self, name)

    monkeypatch.setattr(FloatModel, "read", watching)
    options = "--scheme", "w4a16", "--calib-samples", 8, "--eval-samples", 8, "--json"
    streamed = cli("quantize", source, *options, "--work-dir", tmp_path / "out").json
    assert max(resident) == 1
    monkeypatch.undo()
    whole = cli("eval", tmp_path / "out", "--eval-samples", 8, "--json").json
    assert streamed["fidelity"]["kl"] == pytest.approx(whole["fidelity"]["kl"], rel=0.01)


KILLED_IN_BLOCK_2 = """
import os, signal, paddlenlp
from paddle_quant_plugin.cli.app import main
from paddle_quant_plugin.calibration.block_solver import BlockSolver
solve = BlockSolver.solve
def solve_or_die(self, targets):
    return os.kill(os.getpid(), signal.SIGKILL) if self.block.name.endswith(".2") else solve(self, targets)
BlockSolver.solve = solve_or_die
main()
"""


def test_a_family_without_a_table_resumes_after_a_kill_to_the_same_bytes(cli, tmp_path):
    source = tiny.save(tiny.build("nezha", num_hidden_layers=3), tmp_path / "source")
    command = "quantize", source, "--static-activations", "--calib-samples", 8, "--no-verify", "--work-dir"
    assert tiny.python(KILLED_IN_BLOCK_2, *command, tmp_path / "out").returncode == -signal.SIGKILL
    for name in ("out", "unbroken"):
        cli(*command, tmp_path / name)
    assert (tmp_path / "out/quantize.log").read_text().count("Resumed") == 2
    for name in ("model.safetensors", "quantization.json"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()


def test_a_budget_promotes_the_layer_that_does_harm():
    exact = pictures.randomized(Tower())
    for name, weight in exact.named_parameters():
        if weight.ndim == 2 and name != "blocks.1.mix.weight":
            values = np.where(weight.numpy() > 0, 8, -7).astype("f") / 64  # exact in four bits
            weight.set_value(values)
    quantized = pq.quantize(exact, "w4a16", BATCHES * 2, algorithm="rtn", max_drop=1.5)
    bits = {name: layer.spec.format.bits for name, layer in quantized.named_sublayers() if hasattr(layer, "spec")}
    assert [name for name in bits if bits[name] == 8] == ["blocks.1.mix"]


def test_a_table_with_a_misspelt_list_of_blocks_says_so(caplog):
    with with_table(pq.Architecture(name="llama", blocks="layer", inputs=table_inputs(ARCHITECTURES[0]))):
        pq.quantize(tiny.build("llama"), "w4a16", CALIB, algorithm="awq")
    assert "has its blocks at 'layer', where the model has none" in caplog.text
