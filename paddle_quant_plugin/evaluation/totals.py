"""The running sums of an evaluation."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from .estimates import Ratio
from .outputs import OutputErrors
from .report import Measure


@dataclass
class Totals:
    """What the samples have added so far. A task uses the ratios that apply to it.

    `agreement` ratios compare the two models. `accuracy`, `f1` and `loss` (a cross-entropy) compare the quantized model
    with the labels, and their `float_` versions compare the float model with the labels.

    Attributes:
        harms: The losses that are found without labels, by what they measure.
        vectors: The float and the quantized embedding of each distinct text.
        scores: Each sample's query, and its float and its quantized score.
    """

    harms: dict[Measure, Ratio] = field(default_factory=lambda: defaultdict(Ratio))
    outputs: OutputErrors = field(default_factory=OutputErrors)
    kl: Ratio = field(default_factory=Ratio)
    agreement: Ratio = field(default_factory=Ratio)
    float_accuracy: Ratio = field(default_factory=Ratio)
    accuracy: Ratio = field(default_factory=Ratio)
    float_loss: Ratio = field(default_factory=Ratio)
    loss: Ratio = field(default_factory=Ratio)
    edit_distance: Ratio = field(default_factory=Ratio)
    equal_outputs: Ratio = field(default_factory=Ratio)
    f1_agreement: Ratio = field(default_factory=Ratio)
    float_f1: Ratio = field(default_factory=Ratio)
    f1: Ratio = field(default_factory=Ratio)
    vectors: dict[bytes, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    scores: list[tuple[Hashable, float, float]] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        """Returns whether neither model gave anything to compare, so that the agreement or the error is 0 / 0."""
        return not self.agreement.denominator and self.outputs.is_empty
