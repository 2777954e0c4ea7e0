import numpy as np
import pytest

from paddle_quant_plugin.workflows.static.scoring import metric_of


def square(x, size=10):
    return [[x, 0], [x + size, 0], [x + size, 10], [x, 10]]


def boxes(*rows):
    return {"boxes": [{"cls_id": kind, "coordinate": [x, 0, x + 10, 10]} for kind, x in rows]}


@pytest.mark.parametrize(
    ("found", "wanted", "score"),
    [
        ({"rec_text": "a b"}, {"rec_text": "ab"}, 1),
        ({"rec_texts": ["a", "b", "b"]}, {"rec_texts": ["b", "a"]}, 4 / 5),
        ({"dt_polys": [square(0), square(1), square(54)]}, {"dt_polys": [square(2), square(50)]}, 2 / 5),
        (boxes((0, 0), (1, 50)), boxes((0, 1), (2, 50)), 1 / 2),
        ({"pred": np.array([0, 1, 1, 2])}, {"pred": np.array([0, 1, 0, 1])}, 1 / 3),
    ],
)
def test_scores(found, wanted, score):
    metric = metric_of(found)
    assert np.divide(*metric.match(metric.answer(found), metric.answer(wanted))) == pytest.approx(score)


def test_an_illegible_labelled_box_counts_neither_way():
    found = {"dt_polys": [square(0), square(50)]}
    label = f'[{{"transcription": "a", "points": {square(0)}}}, {{"transcription": "###", "points": {square(50)}}}]'
    metric = metric_of(found)
    assert metric.match(metric.answer(found), metric.label(label)) == (2, 2)
