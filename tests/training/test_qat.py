import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pictures
import pytest
import tiny
from paddle import nn
from paddle.static import InputSpec
from pictures import error, run_onnx, run_paddle

import paddle_quant_plugin as pq
from paddle_quant_plugin.nn.fake_quant import WeightFakeQuant
from paddle_quant_plugin.nn.tunable import TunableModel
from paddle_quant_plugin.numerics.weight import Grid

X, LABELS = pictures.colour_images(32, 0)
X = pictures.preprocessed(X)[:, :, :12, :12].copy()


def two_convolutions():
    layers = nn.Conv2D(3, 8, 3), nn.BatchNorm2D(8), nn.ReLU6(), nn.Conv2D(8, 16, 3, 2), nn.BatchNorm2D(16), nn.ReLU()
    return pictures.randomized(nn.Sequential(*layers, nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(16, 4)))


def train(model, steps):
    optimizer, losses = paddle.optimizer.Adam(0.01, parameters=model.parameters()), []
    for _ in range(steps):
        losses.append(nn.functional.cross_entropy(model(paddle.to_tensor(X)), paddle.to_tensor(LABELS)))
        losses[-1].backward()
        optimizer.step()
        optimizer.clear_grad()
    return list(map(float, losses))


def test_training_then_export_gives_the_outputs_of_the_last_step(tmp_path):
    model = pq.prepare_qat(two_convolutions())
    train(model, 1)
    steps = {name: each.numpy() for name, each in model.named_parameters() if ".log_s" in name}
    losses, expected = train(model, 30), model(paddle.to_tensor(X)).numpy()
    assert losses[-1] < 0.2 * losses[0]
    assert sum(not np.array_equal(each, model.state_dict()[name]) for name, each in steps.items()) == len(steps) - 1
    small = pq.convert(model)
    assert error(small(paddle.to_tensor(X)).numpy(), expected) < 2e-3
    for format in ("paddle", "onnx"):
        pq.export(small, tmp_path / format, format, [InputSpec([None, 3, None, None])])
    assert error(run_paddle(tmp_path / "paddle/inference.json", X), expected) < 2e-3
    exported, operators = run_onnx(tmp_path / "onnx/inference.onnx", X)
    assert error(exported, expected) < 3e-3
    assert operators.count("QLinearConv") == 2 and not {"Conv", "Gemm", "MatMul", "Clip", "Round"} & set(operators)
    assert operators.count("QuantizeLinear") <= 3


def test_a_checkpoint_resumes_and_converts_without_more_data():
    trained, fresh, other = (pq.prepare_qat(two_convolutions()) for _ in range(3))
    train(trained, 5)
    with pytest.raises(pq.QuantizationError, match="No data"):
        pq.convert(fresh)
    for model in (fresh, other):
        model.set_state_dict(trained.state_dict())
    assert error(pq.convert(other)(paddle.to_tensor(X)).numpy(), trained(paddle.to_tensor(X)).numpy()) < 2e-3
    assert train(fresh, 3) == train(trained, 3)


def test_gradients_pass_straight_through_and_steps_learn():
    rounder = WeightFakeQuant(Grid(np.float32([[0.5]]), np.uint8([[8]])), pq.WeightFormat(4))
    weight = paddle.to_tensor([[0.6], [-1.4], [9.0]], stop_gradient=False)
    rounded = rounder(weight)
    (rounded * paddle.to_tensor([[1.0], [2.0], [3.0]])).sum().backward()
    np.testing.assert_allclose(rounded.numpy().ravel(), [0.5, -1.5, 3.5])
    np.testing.assert_allclose(weight.grad.numpy().ravel(), [1, 2, 0])
    assert float(rounder.log_scales.grad) == pytest.approx(-0.1 - 2 * 0.1 + 3 * 3.5)


@pytest.mark.parametrize("family", ["llama", "gpt", "ernie", "bert"])
@pytest.mark.parametrize(
    "recipe",
    [{"scheme": "w8a16"}, {"scheme": "w4a16", "group_size": 32}, {"scheme": "w8a8", "static_activations": True}],
)
def test_fake_quantization_matches_the_kernels(family, recipe, tmp_path):
    exact = tiny.build(family)
    model = pq.prepare_qat(exact, recipe)
    model.eval()
    fake, small = tiny.output(model), pq.convert(model)
    assert error(tiny.output(small), fake) < 0.5 * error(fake, tiny.output(exact))
    small.save_pretrained(tmp_path)
    np.testing.assert_array_equal(tiny.output(type(exact).from_pretrained(str(tmp_path))), tiny.output(small))


def test_it_starts_from_the_calibrated_solution():
    exact, calib = tiny.build("llama"), list(tiny.ids(8, 64, seed=5).numpy())
    model = pq.prepare_qat(exact, "w4a16", calib)
    assert error(tiny.output(pq.convert(model)), tiny.output(pq.quantize(exact, "w4a16", calib))) < 0.01


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_a_cnn_starts_as_quantize_ends_even_from_a_generator(scheme):
    exact, batches = pictures.cnn(), np.split(X, 4)
    bits = {"*": 4} if scheme == "w4a16" else {}
    calibrated = pq.quantize(exact, scheme, batches, static_activations=True, bits=bits)
    start = pq.convert(pq.prepare_qat(exact, scheme, (batch for batch in batches)))
    nearest = pq.convert(pq.prepare_qat(exact, scheme, batches, algorithm="rtn"))
    outputs = [each(paddle.to_tensor(X)).numpy() for each in (exact, calibrated, start, nearest)]
    assert error(outputs[2], outputs[0]) < min(1.1 * error(outputs[1], outputs[0]), error(outputs[3], outputs[0]))


@pytest.mark.parametrize("has_labels", [False, True])
def test_convert_returns_the_state_that_did_best_on_held_out_data(has_labels):
    """Training on labels is good for the labels, and bad for the distance from float."""
    model = pq.prepare_qat(two_convolutions(), calib=[X], eval=[(X, LABELS) if has_labels else X])
    states = [model(paddle.to_tensor(X)).numpy()]
    train(model, 24)
    states.append(model(paddle.to_tensor(X)).numpy())  # this 26th call has the model checked
    for parameter in model.parameters():
        parameter.set_value(parameter * 0.5)
    assert error(pq.convert(model)(paddle.to_tensor(X)).numpy(), states[has_labels]) < 5e-3 < 0.3 < error(*states)


@pytest.mark.parametrize("recipe", [{"group_size": 48}, {"rotate": True}, {"scheme": "w8a16", "symmetric": False}])
def test_tunable_scales_get_the_gradients_of_a_float_model_with_the_same_weights(recipe):
    small = pq.quantize(tiny.build("llama"), {"scheme": "w4a16"} | recipe)
    twin = tiny.build("llama")
    for name, layer in small.named_sublayers():
        if hasattr(layer, "qweight"):
            dict(twin.named_sublayers())[name].weight.set_value(layer.weight.numpy())
    tunable = TunableModel(small)
    outputs = [each(tiny.ids())[0] for each in (small, twin)]
    assert error(*(each.numpy() for each in outputs)) < 1e-4
    for output in outputs:
        output.square().sum().backward()

    # A factor on all of an output's scales is a factor on its column of the weight.
    for name in ("llama.layers.0.mlp.down_proj", "llama.embed_tokens"):
        weight = dict(twin.named_sublayers())[name].weight
        expected = (weight * weight.grad).sum(int("embed" in name)).numpy()
        assert error(tunable.weights[name].log_scales.grad.sum(1).numpy(), expected) < 1e-3


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gradients_pass_through_a_frozen_model_as_through_the_float_one(family):
    def first_layers_gradient(model):
        def keep(layer, inputs, output):
            output.stop_gradient = False
            output.register_hook(lambda gradient: found.append(gradient.numpy()))

        found = []
        dict(model.named_sublayers())[name].register_forward_post_hook(keep)
        output = model(tiny.ids())
        # Paddle crashes if only one of a question answerer's two outputs has a gradient.
        sum(each.square().sum() for each in (output if isinstance(output, tuple) else [output])).backward()
        return found[0]

    exact = tiny.build(family)
    name = next(name for name, layer in exact.named_sublayers() if isinstance(layer, nn.Linear))
    for layer in exact.sublayers():
        if isinstance(layer, nn.LayerNorm):
            layer.weight.set_value(layer.weight * 0.3)
    small = pq.quantize(exact, "w8a16")
    TunableModel(small)
    assert error(first_layers_gradient(small), first_layers_gradient(exact)) < 0.1


def test_paddlenlps_trainer_distills_without_labels(tmp_path):
    from paddlenlp.trainer import Trainer, TrainingArguments

    exact = tiny.build(
        "distilbert",
        zoo.DistilBertForSequenceClassification,
        dropout=0,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    model, ids = pq.prepare_qat(exact, "w4a16", group_size=-1, distill=True), tiny.ids(32, 12)
    rounded = pq.quantize(exact, "w4a16", group_size=-1)
    settings = {"max_steps": 40, "save_steps": 20, "learning_rate": 2e-4, "per_device_train_batch_size": 32}
    arguments = TrainingArguments(str(tmp_path), device="cpu", report_to=["none"], disable_tqdm=True, **settings)
    data = paddle.io.Subset([{"input_ids": each} for each in ids.numpy()], range(32))
    with paddle.utils.unique_name.guard():  # as in a new process
        Trainer(model, args=arguments, train_dataset=data).train()
    resumed = pq.prepare_qat(exact, "w4a16", group_size=-1, distill=True)
    with paddle.utils.unique_name.guard():
        Trainer(resumed, args=arguments, train_dataset=data).train(str(tmp_path / "checkpoint-20"))

    def distance(small):
        return error(*(np.diff(tiny.output(each, ids)) for each in (small, exact)))

    assert max(distance(pq.convert(model)), distance(pq.convert(resumed))) < 0.5 * distance(rounded)
