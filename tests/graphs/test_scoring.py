import numpy as np
import paddle
import pictures
import pytest
from paddle import nn

from paddle_quant_plugin.evaluation.fidelity import NothingMeasured, Reference, measure
from paddle_quant_plugin.workflows.pipeline.answers import to_answer
from paddle_quant_plugin.workflows.static.samples import GraphSample


def sure(prediction):
    scores = {"rec_text": {"rec_score": 1}, "dt_polys": {"dt_scores": [1] * len(prediction.get("dt_polys", ()))}}
    return prediction | scores.get(next(iter(prediction)), {})


def fidelity(found, wanted, label=None):
    reference = Reference([GraphSample(dict, "", "a page", label)], lambda page: to_answer(sure(wanted), page))
    return measure(reference, lambda page: to_answer(sure(found), page)).fidelity


def square(x, size=10):
    return [[x, 0], [x + size, 0], [x + size, 10], [x, 10]]


def instance(width):
    box = {"cls_id": 0, "score": 1, "coordinate": [0, 0, 10, 10]}
    return {"input_img": np.zeros((20, 20, 3)), "boxes": [box], "masks": [np.tile(np.arange(10) < width, (10, 1))]}


def boxes(*rows):
    return {"boxes": [{"cls_id": kind, "score": 1, "coordinate": [x, 0, x + 10, 10]} for kind, x in rows]}


@pytest.mark.parametrize(
    ("found", "wanted", "score"),
    [
        ({"rec_text": "a b"}, {"rec_text": "ab"}, 1),
        ({"rec_formula": "x ^ {2}+1"}, {"rec_formula": "x^{3} + 10"}, 6 / 8),
        ({"structure": ["<table>", "<tr>", "<td>", "</tr>"]}, {"structure": ["<tr>", "<td>", "<td>", "</tr>"]}, 3 / 4),
        ({"feature": np.array([3.0, 4.0])}, {"feature": np.array([0.0, 2.0])}, 4 / 5),
        ({"feature": np.array([np.nan, 1.0])}, {"feature": np.array([0.0, 1.0])}, 0),
        (
            {"overall_ocr_res": {"rec_texts": ["a"]}, "seal_res_list": [{"rec_texts": ["seal"]}]},
            {"overall_ocr_res": {"rec_texts": ["a"]}, "seal_res_list": [{"rec_texts": ["zeal"]}]},
            1 / 2,
        ),
        (instance(width=5), instance(width=10), 1 / 2),
        ({"rec_texts": ["a", "b", "b"]}, {"rec_texts": ["b", "a"]}, 4 / 5),
        ({"dt_polys": [square(0), square(1), square(54)]}, {"dt_polys": [square(2), square(50)]}, 2 / 5),
        (boxes((0, 0), (1, 50)), boxes((0, 1), (2, 50)), 1 / 2),
        ({"pred": np.array([0, 1, 1, 2])}, {"pred": np.array([0, 1, 0, 1])}, 1 / 3),
    ],
)
def test_scores(found, wanted, score):
    assert fidelity(found, wanted).agreement == pytest.approx(score)


def test_an_illegible_labelled_box_counts_neither_way():
    found = {"dt_polys": [square(0), square(50)]}
    label = f'[{{"transcription": "a", "points": {square(0)}}}, {{"transcription": "###", "points": {square(50)}}}]'
    scores = fidelity(found, {"dt_polys": [square(0)]}, label)
    assert scores.accuracy == scores.float_accuracy == 1


@pytest.mark.parametrize(
    "nothing", [{"dt_polys": []}, {"boxes": []}, {"rec_texts": []}, {"rec_text": " "}, {"pred": np.zeros(4)}]
)
def test_two_empty_results_are_no_agreement(nothing):
    with pytest.raises(NothingMeasured):
        fidelity(nothing, nothing)


def test_labels_that_float_never_meets_hide_no_loss():
    scores = fidelity({"rec_text": "b"}, {"rec_text": "a"}, label="c")
    assert (scores.drop, scores.drop_unit) == (100, "estimated points of accuracy")


def linear_model(folder, outputs):
    model = pictures.randomized(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)))
    return model, pictures.save(model, folder, shape=(None, 64))


@pytest.mark.parametrize(
    ("outputs", "labels"),
    [
        (1, np.arange(16) % 2),
        (1, np.linspace(0, 1, 16)),
        (3, np.linspace(0, 1, 16)),
        (3, np.eye(3)[np.arange(16) % 3]),
    ],
    ids=["one logit", "regression", "scores", "one-hot"],
)
def test_labels_that_name_no_class_leave_the_output_error(cli, tmp_path, outputs, labels):
    model, source = linear_model(tmp_path / "source", outputs)
    inputs = pictures.noise(16, 64)
    np.savez(tmp_path / "data.npz", x=inputs, y=labels)
    options = "--scheme", "w8a16", "--eval", tmp_path / "data.npz", "--work-dir", tmp_path / "out", "--json"
    figures = cli("quantize", source, *options).json["fidelity"]
    actual = pictures.run_paddle(tmp_path / "out/inference.json", inputs)
    error = pictures.error(actual, model(paddle.to_tensor(inputs)).numpy())
    assert figures["task"] == "output error" and figures["relative_error"] == pytest.approx(error, rel=0.01)


def test_a_label_past_the_classes_is_refused(refused, tmp_path):
    _, source = linear_model(tmp_path / "source", 3)
    np.savez(tmp_path / "data.npz", x=pictures.noise(3, 64), label=[1, 2, 3])
    options = "--scheme", "w8a16", "--eval", tmp_path / "data.npz", "--work-dir", tmp_path / "out"
    assert "row 3: the label is 3" in refused("quantize", source, *options)
