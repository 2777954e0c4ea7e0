import numpy as np
import paddlenlp.transformers as zoo
import pytest
import tiny

import paddle_quant_plugin as pq


@pytest.mark.parametrize("family", tiny.DECODERS)
@pytest.mark.parametrize("hooked", [False, True])
def test_the_cache_holds_int8_on_both_paths(family, hooked):
    exact, ids = tiny.build(family), tiny.ids(2, 30)
    model = pq.quantize(exact, "kvint8")
    model = tiny.layer_by_layer(model) if hooked else model
    cache = model(ids[:, :25], use_cache=True)[1]
    assert {array.dtype for layer in cache.store.layers for array in (layer.keys, layer.values)} == {np.dtype("int8")}
    keys = exact(ids[:, :25], use_cache=True)[1][0][0].numpy()
    steps = np.abs(keys).max(-1, keepdims=True) / 127
    assert (np.abs(cache[0][0].numpy() - keys) <= 0.501 * steps).all()
    assert (
        1e-4
        < tiny.error(
            tiny.output(model, ids[:, 25:], past_key_values=cache, use_cache=True), tiny.output(exact, ids)[:, 25:]
        )
        < 0.02
    )
    assert model.generate(ids, max_new_tokens=3, decode_strategy="beam_search", num_beams=2)[0].shape == [2, 3]


def test_an_int8_cache_takes_about_a_quarter_of_the_bytes():
    exact = tiny.build("llama", hidden_size=256)
    small, large = (
        pq.quantize(exact, scheme)(tiny.ids(), use_cache=True)[1].nbytes for scheme in ("w8a8+kvint8", "w8a8")
    )
    assert (small, large) == (2 * 20 * 2 * 2 * 2 * (64 + 4), 2 * 20 * 2 * 2 * 2 * 64 * 4)


def test_static_scales_with_the_first_layer_excluded(cli, llama, tmp_path):
    cli(
        "quantize",
        llama,
        "--scheme",
        "w8a8+kvint8",
        "--static-kv",
        "--exclude",
        "layers.0",
        "--calib-samples",
        4,
        "--work-dir",
        tmp_path / "out",
    )
    saved = {name: value for name, value in tiny.tensors(tmp_path / "out").items() if "kv_cache" in name}
    assert list(saved) == ["llama.layers.1.self_attn.kv_cache@scales"]
    assert all(value.shape == (2, 2) and np.isfinite(value).all() and (value > 0).all() for value in saved.values())
    model, exact = (zoo.AutoModelForCausalLM.from_pretrained(str(path)) for path in (tmp_path / "out", llama))
    assert [layer.keys.dtype.name for layer in model(tiny.ids(), use_cache=True)[1].store.layers] == ["float32", "int8"]
    assert tiny.error(tiny.output(model), tiny.output(exact)) < 0.05
    assert model.generate(tiny.ids(), max_new_tokens=5, eos_token_id=-1)[0].shape == [2, 5]


def test_an_encoder_has_no_cache():
    with pytest.raises(pq.QuantizationError, match="an encoder has no cache"):
        pq.quantize(tiny.build("bert"), "w8a8+kvint8")
