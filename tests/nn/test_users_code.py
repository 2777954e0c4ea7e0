"""A user's code runs in a quantized model, wherever it was put and whenever."""

import functools
from types import MethodType

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny
from internals import path_of
from paddle import nn
from paddlenlp.transformers.llama import modeling

import paddle_quant_plugin as pq

FORCED = 77


def tripled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        output = function(*args, **kwargs)
        return (3 * output[0], *output[1:]) if isinstance(output, tuple) else 3 * output

    return wrapper


def with_subclass(layer):
    layer.__class__ = type("Own", (type(layer),), {"forward": tripled(type(layer).forward)})


def on_instance(layer):
    layer.forward = MethodType(tripled(type(layer).forward), layer)


def with_call(layer):
    layer.__class__ = type("Own", (type(layer),), {"__call__": tripled(nn.Layer.__call__)})


def with_hook(layer):
    layer.register_forward_post_hook(tripled(lambda layer, inputs, output: output))


PLACES = {
    "llama": [
        "llama.layers.1.mlp",
        "llama.layers.0.mlp.up_proj",
        "llama.layers.1",
        "llama.norm",
        "llama",
        "lm_head",
        "",
    ],
    "ernie": ["ernie.encoder.layers.1.self_attn", "ernie.embeddings", "ernie.encoder", "ernie.pooler", "ernie", ""],
}


def layer_at(model, place):
    return dict(model.named_sublayers(include_self=True))[place]


def answers(model):
    """The scores of greedy search are its chosen logits, so they show a changed scale."""
    if not model.can_generate():
        return tiny.output(model)
    return np.append(
        tiny.output(model)[:, -1].max(1),
        model.generate(tiny.ids(), attention_mask=paddle.ones([2, 20], "int64"), max_new_tokens=1)[1],
    )


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", [with_subclass, on_instance, with_call, with_hook])
@pytest.mark.parametrize(("family", "place"), [(family, place) for family in PLACES for place in PLACES[family]])
def test_a_changed_layer(family, place, change, when):
    exact = tiny.build(family, tie_word_embeddings=False)
    if when == "after":
        model = pq.quantize(exact, "w8a16")
        answers(model)
        change(layer_at(model, place))
    change(layer_at(exact, place))
    if when == "before":
        model = pq.quantize(exact, "w8a16")
    assert 1e-4 < tiny.error(tiny.output(model), tiny.output(exact)) < 0.06
    assert tiny.error(answers(model), answers(exact)) < 0.06


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(modeling.LlamaMLP, "forward"), (modeling.LlamaModel, "forward"), (modeling, "scaled_dot_product_attention")],
)
def test_a_patch_on_the_hosts_own_code(owner, name, when, monkeypatch):
    exact = tiny.build("llama")
    model = pq.quantize(exact, "w8a16")
    assert path_of(model)[0] == "fused"
    monkeypatch.setattr(owner, name, tripled(getattr(owner, name)))
    if when == "before":
        model = pq.quantize(exact, "w8a16")
    assert tiny.error(tiny.output(model), tiny.output(exact)) < 0.05
    assert path_of(model)[0] == "layer-by-layer"


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_setting_of_a_later_block(when):
    exact = tiny.build("bert")
    model = pq.quantize(exact, "w8a16")
    for each in (exact, model):
        each.bert.encoder.layers[1].activation = nn.functional.tanh
    if when == "before":
        model = pq.quantize(exact, "w8a16")
    assert tiny.error(tiny.output(model), tiny.output(exact)) < 0.03
    assert "the activation of a TransformerEncoderLayer" in path_of(model)[1]


def test_dropout_that_is_switched_on_by_itself():
    model = pq.quantize(tiny.build("ernie"))
    for layers in ([model.dropout], [model.ernie.encoder.layers[1].dropout2]):
        model.eval()
        np.testing.assert_array_equal(tiny.output(model), tiny.output(model))
        layers[0].train()
        assert tiny.error(tiny.output(model), tiny.output(model)) > 0.01


class Adjusting(zoo.LlamaForCausalLM):
    def adjust_logits_during_generation(self, logits):
        return logits + 1e4 * (paddle.arange(tiny.VOCABULARY) == FORCED).astype("float32")


class Searching(zoo.LlamaForCausalLM):
    def greedy_search(self, *args, **kwargs):
        ids, scores = super().greedy_search(*args, **kwargs)
        return paddle.full_like(ids, FORCED), scores


class Generating(zoo.LlamaForCausalLM):
    def generate(self, *args, **kwargs):
        ids, scores = super().generate(*args, **kwargs)
        return paddle.full_like(ids, FORCED), scores

    def save_pretrained(self, folder, **options):
        super().save_pretrained(folder, **options)
        (folder / "own.txt").write_text("own")


@pytest.mark.parametrize("kind", [Adjusting, Searching, Generating])
def test_a_subclass_with_its_own_generation_keeps_the_fused_blocks(kind):
    model = pq.quantize(tiny.build("llama", kind))
    assert model.generate(tiny.ids(), max_new_tokens=3)[0].tolist() == [[FORCED] * 3] * 2
    assert path_of(model)[0] == "fused"


def test_a_subclass_with_its_own_saving(tmp_path):
    model = pq.quantize(tiny.build("llama", Generating))
    model.save_pretrained(tmp_path)
    assert (tmp_path / "own.txt").exists()
    np.testing.assert_array_equal(tiny.output(Generating.from_pretrained(str(tmp_path))), tiny.output(model))


def test_an_int8_cache_is_refused_to_code_that_it_cannot_serve():
    model = tiny.build("llama")
    on_instance(model.llama.layers[1].self_attn)
    with pytest.raises(pq.QuantizationError, match="the forward of a LlamaAttention is not the host's own code"):
        pq.quantize(model, "w8a8+kvint8")


def test_a_budget_is_judged_with_the_users_code():
    exact = tiny.build("llama")
    with_subclass(exact.llama.layers[1].mlp)
    model = pq.quantize(exact, "w8a16", [tiny.ids(16, 40, 2)], eval=[tiny.ids(8, 40, 3)], max_drop=2)
    assert hasattr(model.llama.layers[1].mlp.up_proj, "qweight")


def test_a_forward_on_the_instance_survives_training():
    exact = nn.Sequential(nn.Linear(32, 32))
    on_instance(exact)
    x = paddle.randn([4, 32])
    prepared = pq.prepare_qat(exact, "w8a16")
    assert tiny.error(prepared(x).numpy(), exact(x).numpy()) < 0.02
    assert tiny.error(pq.convert(prepared)(x).numpy(), exact(x).numpy()) < 0.02


def test_a_config_that_asks_every_call_for_more_is_reported_as_layer_by_layer():
    model = pq.quantize(tiny.build("bert", output_hidden_states=True))
    assert path_of(model) == ("layer-by-layer", "the call asks for output_hidden_states")


def test_paddlex_copy_of_the_hosts_patch_keeps_an_encoder_fused(monkeypatch):
    from paddlex.inference.models.common.transformers.transformers import model_outputs

    monkeypatch.setattr(nn.TransformerEncoder, "forward", model_outputs._transformer_encoder_fwd)
    monkeypatch.setattr(nn.TransformerEncoderLayer, "forward", model_outputs._transformer_encoder_layer_fwd)
    exact = tiny.build("ernie")
    model = pq.quantize(exact, "w8a16")
    assert tiny.error(tiny.output(model), tiny.output(exact)) < 0.03
    assert path_of(model)[0] == "fused"
