import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny
from internals import fuse, path_of

import paddle_quant_plugin as pq


def padded():
    ids = tiny.ids(3, 12)
    ids[0, 5:], ids[2, 9:] = 0, 0
    return ids


@pytest.mark.parametrize("family", tiny.ENCODERS)
@pytest.mark.parametrize("masked", [False, True])
def test_float_outputs_match_the_host(family, masked, caplog):
    model = tiny.build(family)
    inputs = {"attention_mask": (padded() != 0).astype("int64")} if masked else {}
    expected = tiny.output(model, padded(), **inputs)
    if family in ("bert", "roberta"):  # each later position of padding repeats the first
        expected[0::3, 6:] = expected[0::3, 5:6]
        expected[2::3, 10:] = expected[2::3, 9:10]
    fuse(model)
    np.testing.assert_allclose(tiny.output(model, padded(), **inputs), expected, atol=1e-4)
    assert path_of(model)[0] == "fused" and "layer by layer" not in caplog.text


@pytest.mark.parametrize(
    "kind", [getattr(zoo, f"{name}ForSequenceClassification") for name in ("Bert", "Ernie", "Roberta")]
)
def test_a_classifier_with_segments_matches_the_host_and_hooks_see_every_token(kind):
    model, shapes = tiny.build("bert", kind, use_task_id=True, task_id=1), []
    expected = tiny.output(model, padded(), token_type_ids=padded() % 2)
    fuse(model)
    np.testing.assert_allclose(tiny.output(model, padded(), token_type_ids=padded() % 2), expected, atol=1e-4)
    model.base_model.register_forward_post_hook(lambda layer, inputs, outputs: shapes.append(outputs[0].shape))
    model(padded())
    assert shapes == [[3, 12, 64]]


def test_a_tagger_keeps_its_labels_on_a_padded_batch():
    exact, ids = tiny.build("bert"), padded()
    labels = [
        tiny.output(model, ids).argmax(-1)[ids.numpy() != 0].tolist() for model in (pq.quantize(exact, "w8a8"), exact)
    ]
    assert labels[0] == labels[1] and len(set(labels[1])) > 1


def test_gradients_at_the_input_are_those_of_the_float_model():
    exact, gradients = tiny.build("bert"), []
    model = pq.quantize(exact, "w8a16")
    for each in (model, exact):
        hidden = exact.bert.embeddings(tiny.ids()).detach()
        hidden.stop_gradient = False
        output = each.bert.encoder(hidden)
        (output if isinstance(output, paddle.Tensor) else output[0]).sin().sum().backward()
        gradients.append(hidden.grad.numpy())
    assert tiny.error(*gradients) < 0.05


MASKS = {
    "causal": lambda: paddle.triu(paddle.full([1, 1, 20, 20], -1e4), 1),
    "booleans": lambda: paddle.tril(paddle.ones([2, 1, 20, 20])).astype("bool"),
    "for each head": lambda: paddle.sin(paddle.arange(3200.0)).reshape([2, 4, 20, 20]),
    "left padding and holes": lambda: (
        (tiny.ids() % 3 != 0).astype("int64").put_along_axis(paddle.to_tensor([[19]] * 2), 1, 1)
    ),
    "all padding": lambda: paddle.zeros([2, 20], "int64"),
}


@pytest.mark.parametrize("mask", MASKS)
def test_any_mask_runs_fused(mask, caplog):
    model = tiny.build("bert")
    expected = tiny.output(model, attention_mask=MASKS[mask]())
    tolerance = 3e-3 if mask == "all padding" else 1e-4  # the host's scores lose bits beside its penalty
    np.testing.assert_allclose(tiny.output(fuse(model), attention_mask=MASKS[mask]()), expected, atol=tolerance)
    assert "layer by layer" not in caplog.text


def test_other_outputs_go_layer_by_layer(caplog):
    model = pq.quantize(tiny.build("bert"))
    assert len(model(tiny.ids(), output_hidden_states=True, return_dict=True).hidden_states) == 3
    assert "asks for output_hidden_states" in caplog.text


def test_a_large_batch_gives_each_row_what_it_gives_alone():
    model = pq.quantize(tiny.build("bert", zoo.BertModel))
    ids = tiny.ids(40, 120).numpy()
    lengths = np.random.default_rng(0).integers(1, 121, 40)
    ids[np.arange(120) >= lengths[:, None]] = 0
    states, pooled = model(paddle.to_tensor(ids))
    for row, length in enumerate(lengths):
        alone = model(paddle.to_tensor(ids[row : row + 1, :length]))
        np.testing.assert_allclose(states[row, :length], alone[0][0], atol=1e-5)
        np.testing.assert_allclose(pooled[row], alone[1][0], atol=1e-5)


@pytest.mark.parametrize("kind", [zoo.ErnieModel, zoo.UIE, zoo.ErnieForTokenClassification, zoo.ErnieForMaskedLM])
def test_the_hosts_embeddings_are_not_called_for_any_head(kind, monkeypatch):
    model = tiny.build("ernie", kind)
    expected = tiny.output(model)
    fuse(model)
    called = []
    call = paddle.nn.Layer.__call__
    monkeypatch.setattr(paddle.nn.Layer, "__call__", lambda self, *a, **k: called.append(self) or call(self, *a, **k))
    np.testing.assert_allclose(tiny.output(model), expected, atol=1e-4)
    assert model in called and model.base_model.embeddings not in called


def test_a_head_that_is_changed_later_is_heeded():
    exact = tiny.build("ernie")
    model = fuse(tiny.build("ernie"))
    tiny.output(model)
    for each in (model, exact):
        each.ernie.pooler.activation = paddle.nn.ReLU()
    np.testing.assert_allclose(tiny.output(model), tiny.output(exact), atol=1e-4)


def test_an_input_past_the_position_table_raises():
    with pytest.raises(ValueError, match="out of range"):
        pq.quantize(tiny.build("bert"))(tiny.ids(1, 513))
