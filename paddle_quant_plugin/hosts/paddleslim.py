"""PaddleSlim's activation observers, under names that start with `slim_`."""

from collections.abc import Iterator
from functools import partial
from importlib import metadata
from importlib.util import find_spec

import numpy as np

from ..errors import QuantizationError
from ..numerics.observers import Observed, Observer

_CLASSES = {"abs_max": "Absmax", "avg": "AVG", "emd": "EMD", "hist": "Hist", "kl": "KL", "mse": "MSE"}
_VALUES = 1 << 17


def _threshold(kind: str, observed: Observed) -> float:
    """They take tensors, so one is drawn from the histogram: a row for each sample, which ends in its peak."""
    import paddle

    try:
        from paddleslim.quant import observers
    except ImportError as error:
        raise QuantizationError(f'PaddleSlim does not import ({error}). Run: pip install ".[slim]"') from None
    peaks, running = observed.sample_peaks[-_VALUES // 2 :, None], observed.counts.cumsum()
    ranks = (np.arange(count := _VALUES // len(peaks) * len(peaks)) + 0.5) * running[-1] / count
    values = np.minimum(observed.magnitudes[np.searchsorted(running, ranks)].reshape(-1, len(peaks)).T, peaks)
    values[:, 1::2] *= -1
    with paddle.base.dygraph.guard():
        observer = getattr(observers, f"{kind}Observer")()._instance(None)
        observer(paddle.to_tensor(np.hstack([values, peaks]), "float32"))
        observer.cal_thresholds()
        return float(observer.scales())


def observers() -> Iterator[Observer]:
    for name, kind in _CLASSES.items() if find_spec("paddleslim") else ():
        yield Observer(f"slim_{name}", partial(_threshold, kind))


def opencv_clash() -> str | None:
    """PaddleSlim pins opencv-python and PaddleX opencv-contrib-python. Both own `cv2`, and the last installed wins."""
    names = ("opencv-contrib-python", "opencv-python", "opencv-python-headless", "opencv-contrib-python-headless")
    found = {name: each.version for name in names for each in metadata.distributions(name=name)}
    if names[0] not in found or len(set(found.values())) == 1 or not find_spec("paddlex"):
        return None
    others = " ".join(name for name in found if name != names[0])
    return (
        f"{others} and PaddleX's {names[0]} overwrite each other's cv2. PaddleSlim's observers need neither. "
        f"Run: pip uninstall -y {others} && pip install --force-reinstall --no-deps {names[0]}=={found[names[0]]}"
    )
