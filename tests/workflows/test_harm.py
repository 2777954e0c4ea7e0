"""The losses and their intervals, against values that are worked out by hand or by SciPy."""

import json

import numpy as np
import pytest
from scipy import stats

from paddle_quant_plugin.evaluation import speed, tasks
from paddle_quant_plugin.evaluation.estimates import Ratio
from paddle_quant_plugin.evaluation.fidelity import Reference, measure
from paddle_quant_plugin.evaluation.metrics import FoundItems, GeneratedText, PooledEmbedding
from paddle_quant_plugin.evaluation.questions import find_answer
from paddle_quant_plugin.evaluation.report import Report, Size, Speed
from paddle_quant_plugin.evaluation.tasks import Answer
from paddle_quant_plugin.evaluation.verdict import grade
from paddle_quant_plugin.evaluation.wording import headline
from paddle_quant_plugin.workflows.pipeline.answers import to_answer
from paddle_quant_plugin.workflows.static.samples import GraphSample


def measured(task, exact, rounded, truths=None):
    reference = Reference(range(len(exact)), lambda place: Answer(task, exact[place], truths and truths[place]))
    return measure(reference, lambda place: Answer(task, rounded[place]))


def predicted(exact, rounded, label=None, count=20):
    """Compares two of PaddleX's predictions, as if each of several pages had given them."""
    reference = Reference([GraphSample(dict, "", "a page", label)] * count, lambda page: to_answer(exact, page))
    return measure(reference, lambda page: to_answer(rounded, page))


def harms(measurement):
    return {harm.measure: harm.value for harm in measurement.fidelity.harms}


def votes(first):
    """Returns the logits of a text model that gives the first of two classes this probability, once it is tempered."""
    return 2 * np.log([[first, 1 - first]])


def test_the_interval_of_a_mean_is_students():
    values = np.random.default_rng(0).exponential(size=25)
    estimate = Ratio([(value, 1) for value in values]).estimate(counts_errors=False)
    assert estimate[1:] == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(0.9))


def test_the_interval_of_a_lead_is_the_paired_one():
    random = np.random.default_rng(0)
    first = random.normal(size=40)
    second = first + random.normal(0, 0.01, 40)
    lead = Ratio([(each, 1) for each in first]).estimate_lead(Ratio([(each, 1) for each in second]), False)
    assert lead[1:] == pytest.approx(stats.ttest_rel(first, second).confidence_interval(0.9))


def test_nine_intervals_in_ten_hold_the_true_rate_though_errors_cluster_by_page():
    random = np.random.default_rng(0)
    held = 0
    for _ in range(400):
        characters = random.integers(200, 2000, 40)
        errors = random.binomial(characters, random.uniform(0, 0.04, 40))
        estimate = Ratio(list(zip(errors, characters, strict=True))).estimate()
        held += estimate.low <= 0.02 <= estimate.high
    assert 0.85 < held / 400 < 0.95


@pytest.mark.parametrize(
    ("sureness", "changed", "points", "loss"),
    [(0.505, 60, 0.15, "negligible"), (0.75, 12, 1.5, "noticeable"), (0.95, 24, 5.4, "serious")],
)
def test_a_changed_answer_counts_as_far_as_float_was_sure(sureness, changed, points, loss):
    exact = [votes(sureness)] * 400
    result = measured(tasks.SEQUENCE_CLASSIFICATION, exact, [votes(0.1)] * changed + exact[changed:])
    assert (result.fidelity.drop, grade(result).loss) == (pytest.approx(points), loss)


@pytest.mark.parametrize(
    ("spoilt", "mended", "loss"),
    [(2, 0, "negligible"), (3, 0, "noticeable"), (11, 0, "serious"), (30, 30, "negligible")],
)
def test_labels_decide(spoilt, mended, loss):
    right, wrong = votes(0.99), votes(0.01)
    exact = [right] * 160 + [wrong] * 40
    rounded = [wrong] * spoilt + [right] * (160 - spoilt + mended) + [wrong] * (40 - mended)
    assert grade(measured(tasks.SEQUENCE_CLASSIFICATION, exact, rounded, [np.array([0])] * 200)).loss == loss


def test_an_interval_across_a_limit_asks_for_the_samples_that_settle_it():
    def verdict(count):
        rounded = [votes(0.01 if place % 200 == 0 else 0.99) for place in range(count)]
        return grade(measured(tasks.SEQUENCE_CLASSIFICATION, [votes(0.99)] * count, rounded))

    unsettled = verdict(200)
    assert (unsettled.loss, unsettled.doubts) == ("negligible", ["close call"])
    assert 200 < unsettled.samples_needed < 1000 and verdict(unsettled.samples_needed).doubts == []


def test_a_wide_interval_on_a_limit_still_asks_for_more_data():
    def verdict(count):
        rounded = [votes(0.001 if place % 100 == 0 else 0.999) for place in range(count)]
        return grade(measured(tasks.SEQUENCE_CLASSIFICATION, [votes(0.999)] * count, rounded, [np.array([0])] * count))

    assert verdict(200).samples_needed > 2000 and verdict(6000).samples_needed is None


@pytest.mark.parametrize(
    ("share", "loss"), [(0.59, "negligible"), (0.6, "noticeable"), (0.78, "noticeable"), (0.79, "serious")]
)
def test_a_language_model_is_graded_by_its_kl(share, loss):
    # KL((½, ½) ‖ (p, 1 - p)) is -½ ln(4 p (1 - p)): 0.0165, 0.0204, 0.188 and 0.205.
    logits = np.log(np.tile([share, 1 - share], (2000, 1)))
    verdict = grade(measured(tasks.LANGUAGE_MODEL, [np.zeros((2000, 2))], [logits], [np.zeros(2000, int)]))
    assert (verdict.loss, verdict.doubts) == (loss, [])


def test_a_document_model_with_floats_probabilities_is_still_held_to_floats_text():
    exact, rounded = (GeneratedText(text, np.zeros((4, 3))) for text in ("abcdefghij", "abcdefghix"))
    verdict = grade(measured(tasks.DOCUMENT_READING, [exact], [rounded]))
    assert (verdict.loss, verdict.doubts) == ("serious", ["little data"])


@pytest.mark.parametrize(("found", "doubts"), [(0, ["little data"]), (149, ["little data"]), (150, [])])
def test_an_f1_needs_enough_spans_however_many_samples_have_none(found, doubts):
    answers = [FoundItems(frozenset([(1, 2)] if place < found else []), np.ones(2)) for place in range(300)]
    assert grade(measured(tasks.INFORMATION_EXTRACTION, answers, answers)).doubts == doubts


@pytest.mark.parametrize(("shared", "loss"), [(0, "negligible"), (0.6, "noticeable"), (0.97, "serious")])
def test_an_embedders_error_weighs_more_the_closer_its_texts_lie(shared, loss):
    axes = np.eye(42)
    exact = shared**0.5 * axes[40] + (1 - shared) ** 0.5 * axes[:40]
    rounded = 0.985 * exact + (1 - 0.985**2) ** 0.5 * axes[41]
    result = measured(tasks.TEXT_EMBEDDING, *([PooledEmbedding(x, x) for x in each] for each in (exact, rounded)))
    assert (result.fidelity.drop, grade(result).loss) == (pytest.approx(1.5), loss)


def span(first, last, text=""):
    return find_answer(60 * np.eye(8)[[first, last]], np.arange(8) > 1)._replace(text=text)


def test_answers_to_questions_are_scored_as_squad_scores_them():
    exact = [span(2, 4, "The Eiffel Tower!"), span(2, 4, "北京大学")]
    rounded = [span(3, 5, "tower in Paris"), span(2, 3, "北京")]
    result = measured(tasks.SPAN_EXTRACTION, exact, rounded, [("Louvre", "eiffel tower"), ("北京大学",)])
    figures = result.fidelity
    assert (figures.float_accuracy, figures.float_f1, figures.accuracy) == (1, 1, 0)
    assert figures.f1 == pytest.approx((2 / 5 + 4 / 6) / 2) and figures.drop == pytest.approx(100 * (1 - figures.f1))
    assert harms(result)["answers"] == pytest.approx(100 * (1 / 3 + 1 / 5) / 2)


def page(*texts, score=1.0):
    return {"rec_texts": texts, "rec_scores": [score] * len(texts)}


@pytest.mark.parametrize(
    ("exact", "rounded", "points"),
    [
        (page("abcde", "fghij"), page("abcdx", "fghij"), 10),
        (page("abcde", "fghij", score=0.9), page("abcdx", "fghij"), 0),  # one character in five is at even odds
        (page("abcde", "fghij"), page("abc", "de fghij"), 0),
        (page("abcde", "fghij"), page("fghij"), 50),
    ],
    ids=["sure", "float's own noise", "split elsewhere", "a lost line"],
)
def test_a_page_loses_the_characters_that_float_was_sure_of(exact, rounded, points):
    assert harms(predicted(exact, rounded))["answers"] == pytest.approx(points, abs=1e-9)


@pytest.mark.parametrize(("text", "points"), [("abcdefghix", 0), ("abcdefghxx", 40), ("x", 100)])
def test_a_lines_doubtful_characters_excuse_only_as_many_changes(text, points):
    exact, rounded = ({"rec_text": each, "rec_score": 0.92} for each in ("abcdefghij", text))
    assert predicted(exact, rounded).fidelity.drop == pytest.approx(points)


def test_invented_text_is_a_loss():
    assert grade(predicted(page("abcde"), page("abcde", "noise"))).harm.measure == "extra text"


def test_a_pages_labels_score_its_characters():
    label = json.dumps([{"transcription": text} for text in ("ABC DE", "###", "fghij")])
    figures = predicted(page("abcde", "fghix"), page("abxde", "fgix"), label).fidelity
    assert (figures.float_accuracy, figures.accuracy, figures.drop) == pytest.approx((0.9, 0.7, 20))


def regions(*places, score=0.9, **more):
    return {"boxes": [{"cls_id": 0, "score": score, "coordinate": [x, 0, x + 9, 9], **more} for x in places]}


@pytest.mark.parametrize(
    ("exact", "rounded", "cause", "loss"),
    [
        (regions(0, 20, 40), regions(40, 20, 0), None, "negligible"),
        (regions(0, 20, 40, order=1), regions(40, 20, 0, order=1), "order", "serious"),
        (regions(0, 20, 40), regions(0, 20, 40, score=0.7), "scores", "serious"),
        (regions(0, 20, 40), regions(), "answers", "serious"),
    ],
    ids=["a set", "reading order", "scores", "all lost"],
)
def test_boxes_are_judged_as_a_set_by_their_scores_and_by_their_order(exact, rounded, cause, loss):
    verdict = grade(predicted(exact, rounded))
    assert verdict.loss == loss and cause in (None, verdict.harm.measure)


@pytest.mark.parametrize("axis", [1, 2])
def test_scores_beside_pixels_in_one_output_are_judged_by_themselves(axis):
    random = np.random.default_rng(0)
    exact = np.concatenate([random.uniform(0, 640, (1, 4, 50)), random.uniform(0, 1, (1, 1, 50))], 1)
    rounded = exact * np.array([1, 1, 1, 1, 0.7])[:, None]
    result = measured(tasks.OUTPUT_ERROR, *([[np.moveaxis(each, 1, axis)]] * 30 for each in (exact, rounded)))
    assert (result.fidelity.drop, grade(result).loss) == (pytest.approx(30), "serious")


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        ([0.8] * 3, "1.2 times as fast as float"),
        ([0.5, 0.8, 1.3], "too unsteady"),
        ([0.7, 1.2, 1.3], "too unsteady"),
        ([1.2] * 3, "slower than float"),
    ],
)
def test_no_speed_is_claimed_inside_its_spread(monkeypatch, seconds, words):
    clocks = {"float": iter([9, 1, 1, 1]), "result": iter([9, *seconds])}
    monkeypatch.setattr(speed, "_time_call", lambda run, sample: run())
    models = {name: clock.__next__ for name, clock in clocks.items()}
    rates = speed.samples_per_second(models, [None], type("Rounds", (), {"minimum": 4, "maximum": 4, "seconds": 0}))
    timing = Speed.of_samples(1, rates["result"]).compare_with("float", Speed.of_samples(1, rates["float"]))
    report = Report.model_construct(size=Size(bytes=1), speed=timing)
    assert words in headline(report, grade(predicted(page("a"), page("a")))).english
