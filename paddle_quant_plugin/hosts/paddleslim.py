"""Offers PaddleSlim's activation observers, which choose clipping thresholds, under names that start with `slim_`."""

from functools import partial
from importlib import metadata
from importlib.util import find_spec

import numpy as np

from ..errors import QuantizationError
from ..numerics.observers import Observed, Observer

_CLASS_NAMES = {
    "slim_abs_max": "AbsmaxObserver",
    "slim_avg": "AVGObserver",
    "slim_emd": "EMDObserver",
    "slim_hist": "HistObserver",
    "slim_kl": "KLObserver",
    "slim_mse": "MSEObserver",
}
_MAX_VALUES = 1 << 17
_MAX_SAMPLES = _MAX_VALUES // 2

_PADDLEX_OPENCV = "opencv-contrib-python"
_OTHER_OPENCVS = ("opencv-python", "opencv-python-headless", "opencv-contrib-python-headless")


def list_observers() -> list[Observer]:
    """Returns the observers if PaddleSlim is installed. It is imported only when one of them is used."""
    if not find_spec("paddleslim"):
        return []
    return [Observer(name, partial(_compute_threshold, class_name)) for name, class_name in _CLASS_NAMES.items()]


def _compute_threshold(class_name: str, observed: Observed) -> float:
    """Returns the magnitude at which PaddleSlim's observer of this class would clip the activations."""
    import paddle

    try:
        import paddleslim.quant.observers as slim_observers
    except ImportError as error:
        raise QuantizationError(f'PaddleSlim does not import ({error}). Run: pip install ".[slim]"') from None
    with paddle.base.dygraph.guard():
        factory = getattr(slim_observers, class_name)()
        observer = factory._instance(None)  # it watches no layer
        observer(paddle.to_tensor(_draw_activations(observed), "float32"))
        observer.cal_thresholds()
        return float(observer.scales())


def _draw_activations(observed: Observed) -> np.ndarray:
    """Rebuilds activations from our histogram, since PaddleSlim's observers take only tensors.

    Each calibration sample gets one row, whose last value is that sample's largest magnitude.
    """
    peaks = observed.sample_peaks[-_MAX_SAMPLES:, None]
    row_count = len(peaks)
    row_length = _MAX_VALUES // row_count
    value_count = row_count * row_length

    cumulative_counts = observed.counts.cumsum()
    ranks = (np.arange(value_count) + 0.5) * cumulative_counts[-1] / value_count
    quantiles = observed.magnitudes[np.searchsorted(cumulative_counts, ranks)]

    rows = quantiles.reshape(row_length, row_count).T  # dealt out in turn, so that each row spans the histogram
    rows = np.minimum(rows, peaks)
    rows[:, 1::2] *= -1  # the histogram keeps no signs
    return np.hstack([rows, peaks])


def find_opencv_clash() -> str | None:
    """Returns the problem and its remedy, for `doctor`, if two OpenCV distributions overwrite each other.

    PaddleSlim pins opencv-python and PaddleX opencv-contrib-python. Both own `cv2`, and the one installed last wins.
    """
    versions = {}
    for name in (_PADDLEX_OPENCV, *_OTHER_OPENCVS):
        for distribution in metadata.distributions(name=name):
            versions[name] = distribution.version
    versions_differ = len(set(versions.values())) > 1
    if not (_PADDLEX_OPENCV in versions and versions_differ and find_spec("paddlex")):
        return None
    others = " ".join(name for name in _OTHER_OPENCVS if name in versions)
    requirement = f"{_PADDLEX_OPENCV}=={versions[_PADDLEX_OPENCV]}"
    return (
        f"{others} and PaddleX's {_PADDLEX_OPENCV} overwrite each other's cv2. PaddleSlim's observers need neither. "
        f"Run: pip uninstall -y {others} && pip install --force-reinstall --no-deps {requirement}"
    )
