"""The Python names, parameters and attributes that the latest release documents."""

import inspect
from operator import attrgetter

import numpy as np
import paddle
import pytest
import release_1

import paddle_quant_plugin as pq

PLUGIN_NAMES = (
    "hookimpl Scheme WeightFormat Algorithm Problem Grid QuantizedWeight Observer Observed Kernels Matrix Architecture "
    "BlockInput Exporter Export ModelView LayerView"
)
# Each function's documented parameters, as the signature of a lambda. It may have gained others since.
SIGNATURES = {
    "quantize": lambda layer, scheme="w8a8", calib=None, *, tokenizer=None, inplace=False: None,
    "Recipe.__init__": lambda self, scheme="w8a8": None,
    "prepare_qat": lambda model, scheme="w8a8", calib=None, *, tokenizer=None, distill=False, inplace=False: None,
    "ImperativePTQ": lambda config="w8a8", *, quant_config=None: None,
    "WeightQuantization": lambda model_dir, model_filename=None, params_filename=None: None,
    "export": lambda model, work_dir, format="paddle", input_spec=None, *, examples=None, overwrite=False: None,
    "activate": lambda: None,
}
# Calls from the docs' examples: the count of positional arguments, and the keywords.
CALLS = [
    ("quantize", 2, "max_drop eval"),
    ("prepare_qat", 2, "static_activations"),
    ("convert", 1, ""),
    ("convert", 4, "save_int8"),
    ("quant_aware", 4, "for_test"),
    ("quant_post", 4, ""),
    ("ImperativePTQ.quantize", 2, "fuse fuse_list"),
    ("ImperativePTQ.convert", 2, ""),
    ("ImperativePTQ.save_quantized_model", 4, "output_spec"),
    ("WeightQuantization.quantize_weight_to_int", 2, "weight_bits quantizable_op_type"),
    ("WeightQuantization.quantize_weight_to_int", 2, "weight_quantize_type threshold_rate"),
]
# Each field's default, then another value that it takes.
RECIPE_FIELDS = {
    "scheme": ("w8a8", "w8a8+kvint8"),
    "algorithm": ("auto", "awq+gptq"),
    "group_size": (None, 32),
    "symmetric": (False, True),
    "rotate": (False, True),
    "include": ((), ("mlp", "re:.*_proj")),
    "exclude": ((), ("layers.0",)),
    "bits": ({}, {"down_proj": 8}),
    "calib": (None, "calib.txt"),
    "calib_samples": (None, 3),
    "calib_seqlen": (512, 64),
    "eval": (None, "dev.txt"),
    "eval_samples": (None, 5),
    "eval_seqlen": (512, 32),
    "text_column": ((), ("question", "context")),
    "label_column": (None, "class"),
    "encoding": (None, "gbk"),
    "static_activations": (False, True),
    "static_kv": (False, True),
    "observer": ("mse", "kl"),
    "max_drop": (None, 1.5),
    "max_size": (None, 2_000_000),
    "memory_budget": (512_000_000, 3_000_000),
    "seed": (0, 7),
}


def test_the_names():
    names = [*PLUGIN_NAMES.split(), *SIGNATURES, *(name for name, _, _ in CALLS), "QuantizationError", "BudgetError"]
    for name in names:
        assert name.partition(".")[0] in pq.__all__ and callable(attrgetter(name)(pq))


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_keeps_its_parameters_and_their_defaults(name):
    signature = inspect.signature(attrgetter(name)(pq))
    documented = inspect.signature(SIGNATURES[name]).parameters
    for parameter in documented.values():
        assert signature.parameters[parameter.name].default == parameter.default

    positional = [each.name for each in documented.values() if each.kind is not each.KEYWORD_ONLY]
    assert list(signature.bind(*positional).arguments) == positional
    signature.bind(**documented)


@pytest.mark.parametrize(("name", "count", "keywords"), CALLS)
def test_a_documented_call_still_binds(name, count, keywords):
    inspect.signature(attrgetter(name)(pq)).bind(*range(count), **dict.fromkeys(keywords.split()))


def test_a_missed_budget_carries_the_report_of_the_best_attempt():
    layer = paddle.nn.Sequential(paddle.nn.Linear(16, 16), paddle.nn.Linear(16, 4))
    batches = [paddle.randn([8, 16]) for _ in range(8)]
    with pytest.raises(pq.BudgetError) as raised:
        pq.quantize(layer, "w4a16", batches[:6], eval=batches[6:], max_drop=0)
    assert {"size", "fidelity"} <= raised.value.report.keys()


def test_the_errors():
    assert issubclass(pq.QuantizationError, ValueError)
    assert issubclass(pq.BudgetError, pq.QuantizationError)


def test_the_fields_of_a_recipe():
    defaults = {name: default for name, (default, _) in RECIPE_FIELDS.items()}
    others = {name: other for name, (_, other) in RECIPE_FIELDS.items()}
    for recipe, expected in ((pq.Recipe(), defaults), (pq.Recipe(**others), others)):
        assert {name: getattr(recipe, name) for name in RECIPE_FIELDS} == expected


@pytest.mark.parametrize(
    ("field", "given", "kept"),
    [
        ("max_size", "105MB", 105_000_000),
        ("max_size", "1.5GiB", 3 * 2**29),
        ("max_size", 105, 105_000_000),
        ("max_size", 2_000_000, 2_000_000),
    ],
)
def test_another_way_to_write_a_field(field, given, kept):
    assert getattr(pq.Recipe(**{field: given}), field) == kept


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("scheme", "w8a8 int8 w8a16 w8 w4a16 int4 w16 kvint8 w4a16+kvint8"),
        ("algorithm", "auto rtn awq gptq smoothquant smoothquant+gptq"),
        ("observer", "mse abs_max moving_average percentile hist kl"),
    ],
)
def test_the_built_in_choices(field, values):
    for value in values.split():
        pq.Recipe(**{field: value})
    with pytest.raises(pq.QuantizationError):
        pq.Recipe(**{field: "no_such_choice"})


def test_what_a_converted_layer_stores():
    ptq = pq.ImperativePTQ({"observer": "abs_max"})
    hooked = ptq.quantize(release_1.small_cnn())
    hooked(paddle.linspace(-1, 3, 108).reshape([1, 3, 6, 6]))
    converted = ptq.convert(hooked)

    convolution = converted[0]
    assert convolution.qweight.dtype == paddle.int8
    assert convolution.weight_scales.size == 8
    assert convolution.weight_bits == 7
    assert float(convolution.input_rounding.scale) == pytest.approx(4 / 255, rel=0.01)
    assert int(convolution.input_rounding.zero_point) == 64
    assert float(convolution.output_rounding.scale) > 0
    assert int(convolution.output_rounding.zero_point) == 0  # a ReLU follows
    assert (convolution.input_rounding.bits, convolution.output_rounding.bits) == (8, 8)

    linear = converted[-1]
    assert np.any(np.asarray(linear.qweight))
    assert linear.spec.format.bits == 8
    assert linear.step > 0
    assert linear.output_step > 0
