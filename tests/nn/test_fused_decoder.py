import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny
from internals import fuse, path_of
from paddlenlp.generation import StoppingCriteria, StoppingCriteriaList

import paddle_quant_plugin as pq

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def fused_float(model):
    model = copy.deepcopy(model)
    fuse(model)
    assert path_of(model)[0] == "fused"
    return model


def padded():
    ids, mask = tiny.ids(2, 9), paddle.ones([2, 9], "int64")
    ids[0, :4], mask[0, :4] = 0, 0
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("family", tiny.DECODERS)
def test_logits_match_the_host(family):
    model = tiny.build(family)
    inputs = padded()
    real = inputs["attention_mask"].numpy() == 1
    np.testing.assert_allclose(
        tiny.output(fused_float(model), **inputs)[real], tiny.output(model, **inputs)[real], atol=1e-4
    )


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_scaling": LLAMA3},
        *({"rope_scaling_type": kind, "rope_scaling_factor": 2} for kind in ("linear", "ntk", "dynamic_ntk")),
    ],
)
def test_rope_scaling_matches_the_host_past_the_trained_length(rope):
    model = tiny.build("llama", max_position_embeddings=40 if "rope_scaling" in rope else 24, **rope)
    inputs = {
        "input_ids": tiny.ids(1, 20),
        "attention_mask": paddle.ones([1, 20], "int64"),
        "max_new_tokens": 16,
        "eos_token_id": -1,
    }
    for actual, expected in zip(fused_float(model).generate(**inputs), model.generate(**inputs), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral", "gemma"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.5, "min_new_tokens": 3, "trunc_input": False},
        {"decode_strategy": "sampling", "top_k": 1, "num_return_sequences": 2},
        {"decode_strategy": "beam_search", "num_beams": 3},
        {"decode_strategy": "beam_search", "num_beams": 4, "num_beam_groups": 2, "diversity_rate": 0.5},
    ],
)
def test_generate_matches_the_host(family, options):
    model, results = tiny.build(family), []
    for each in (fused_float(model), model):
        paddle.seed(1)
        results.append(each.generate(**padded(), max_new_tokens=8, **options))
    assert results[0][0].tolist() == results[1][0].tolist()
    np.testing.assert_allclose(results[0][1].numpy(), results[1][1].numpy(), atol=1e-4)


def test_end_tokens_streamers_and_stopping_criteria_match_the_host():
    class Collect(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    class StopAt(StoppingCriteria):
        def __call__(self, input_ids, scores):
            return input_ids.shape[1] == 15

    model, streams = tiny.build("qwen2"), [Collect(), Collect()]
    end = model.generate(**padded(), max_new_tokens=2)[0][0, 1].item()
    for each, stream in zip((fused_float(model), model), streams, strict=True):
        each.generate(
            **padded(),
            max_new_tokens=30,
            eos_token_id=[end, 1],
            streamer=stream,
            stopping_criteria=StoppingCriteriaList([StopAt()]),
        )
    assert streams[0] == streams[1]
    assert len(streams[0]) == 7 and streams[0][3][0] == [0]


def test_a_prompt_longer_than_one_call_takes():
    model, ids = tiny.build("llama"), tiny.ids(8, 250)
    mask = (paddle.arange(250) >= paddle.arange(8)[:, None] * 20).astype("int64")
    ours, theirs = (each(ids, attention_mask=mask, use_cache=True)[0][:, 140:] for each in (fused_float(model), model))
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-4)
    first_token = fused_float(model).generate(ids, attention_mask=mask, max_new_tokens=1)[0]
    assert first_token[:, 0].tolist() == theirs[:, -1].argmax(-1).tolist()


@pytest.mark.parametrize("family", ["llama", "gpt"])
def test_a_padded_prompt_continues_as_it_does_alone_even_without_a_mask(family):
    model, ids = fused_float(tiny.build(family)), padded()["input_ids"]
    assert (
        model.generate(ids, max_new_tokens=6)[0][0].tolist()
        == model.generate(ids[:1, 4:], max_new_tokens=6)[0][0].tolist()
    )


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt"])
def test_a_cache_can_be_reused_and_exchanged_with_the_host(family):
    model, ids = tiny.build(family), tiny.ids(2, 70)
    fused, expected = fused_float(model), tiny.output(model, ids)[:, 60:]
    ours, theirs = (each(ids[:, :60], use_cache=True)[1] for each in (fused, model))
    fused(tiny.ids(2, 3, seed=9), past_key_values=ours, use_cache=True)
    for runner, past in ((fused, ours), (fused, theirs), (tiny.layer_by_layer(fused_float(model)), ours)):
        np.testing.assert_allclose(tiny.output(runner, ids[:, 60:], past_key_values=past), expected, atol=1e-4)
    np.testing.assert_allclose(ours[1][0].numpy(), theirs[1][0].numpy(), atol=1e-4)


@pytest.mark.parametrize("family", tiny.DECODERS)
def test_mixed_bit_widths_agree_on_both_paths(family):
    model = pq.quantize(tiny.build(family), "w8a16", bits={"layers.0": 4}, exclude="layers.1.self_attn")
    assert path_of(model)[0] == "fused"
    fused = tiny.output(model)
    assert path_of(tiny.layer_by_layer(model)) == ("layer-by-layer", "a layer has forward hooks")
    assert tiny.error(fused, tiny.output(model)) < 3e-4


def test_attention_outputs_hooks_and_gradients_go_layer_by_layer():
    exact = tiny.build("llama")
    model, seen = pq.quantize(exact, "w8a16"), []
    attentions = [
        each(tiny.ids(), output_attentions=True, return_dict=True).attentions[1].numpy() for each in (model, exact)
    ]
    assert tiny.error(*attentions) < 0.03
    hook = model.llama.layers[1].mlp.down_proj.register_forward_post_hook(lambda *arguments: seen.append(1))
    model(tiny.ids())
    hook.remove()
    assert seen == [1] and path_of(model)[0] == "fused"
    gradients = []
    for each in (model, exact):
        embeds = exact.llama.embed_tokens(tiny.ids()).detach()
        embeds.stop_gradient = False
        each(inputs_embeds=embeds)[0].square().sum().backward()
        gradients.append(embeds.grad.numpy())
    assert tiny.error(*gradients) < 0.05


def test_changed_weights_reach_the_fused_path():
    model, other = (pq.quantize(tiny.build("llama", seed=seed)) for seed in (0, 1))
    clone, before = copy.deepcopy(model), tiny.output(model)
    model.set_state_dict(other.state_dict())
    np.testing.assert_array_equal(tiny.output(model), tiny.output(other))
    np.testing.assert_array_equal(tiny.output(clone), before)


def test_threads_can_generate_at_once():
    model = pq.quantize(tiny.build("llama"), "w4a16+kvint8")

    def run(seed):
        return model.generate(tiny.ids(1, 5, seed), max_new_tokens=20)[0].tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(8))) == list(map(run, range(8)))


@pytest.mark.parametrize("hooked", [False, True])
def test_bad_calls_raise(hooked):
    model = pq.quantize(tiny.build("llama", max_position_embeddings=32))
    model = tiny.layer_by_layer(model) if hooked else model
    cache = model(tiny.ids(), use_cache=True)[1]
    for inputs, message in (
        ({"input_ids": tiny.ids(1, 33)}, "past the model's limit of 32"),
        ({"input_ids": tiny.ids(), "past_key_values": cache}, "past the model's limit"),
        ({"input_ids": paddle.to_tensor([[1, 272]])}, "272 is out of range"),
        ({"input_ids": paddle.to_tensor([[-1]])}, "-1 is out of range"),
        ({"input_ids": paddle.ones([1, 2])}, "must be int64"),
        ({"input_ids": paddle.to_tensor([1, 2])}, "must have shape"),
        ({"input_ids": np.ones((1, 2), "int64")}, "must be a paddle.Tensor"),
        ({"inputs_embeds": paddle.ones([1, 2, 63])}, "must have shape"),
        ({"inputs_embeds": paddle.ones([1, 2, 64], "float64")}, "must be float32"),
        ({"input_ids": tiny.ids(), "attention_mask": paddle.ones([2, 3])}, "attention_mask must"),
        ({"input_ids": tiny.ids(), "position_ids": tiny.ids()}, "position_ids must"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            model(**inputs)
    with pytest.raises(ValueError, match="past the model's limit"):
        model.generate(tiny.ids(), max_new_tokens=50, eos_token_id=-1)


def test_a_config_that_the_block_cannot_follow_says_so():
    exact = tiny.build("llama", alibi=True)
    model = pq.quantize(exact, "w8a16")
    assert path_of(model) == ("layer-by-layer", "the config sets alibi=True")
    assert isinstance(model, zoo.LlamaForCausalLM) and tiny.error(tiny.output(model), tiny.output(exact)) < 0.03
