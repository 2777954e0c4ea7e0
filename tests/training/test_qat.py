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
