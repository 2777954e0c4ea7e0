"""The private parts that several tests reach for, in one place."""

from paddle_quant_plugin.checkpoints.float_model import FloatModel
from paddle_quant_plugin.checkpoints.lazy_tensors import QuantizedState
from paddle_quant_plugin.manifest import Manifest
from paddle_quant_plugin.nn.state import get_state
from paddle_quant_plugin.plugin_api import Location
from paddle_quant_plugin.workflows.dynamic.building import build_model, describe_runtime
from paddle_quant_plugin.workflows.lookup import find_model


def path_of(model):
    runtime = describe_runtime(model)
    return runtime.path, runtime.reason


def manifest_of(model):
    return get_state(model).manifest


def fuse(model):
    """Puts a float model on the fused path, for which the host itself is then an exact oracle."""
    return build_model(model, QuantizedState(Manifest(recipe={}, layers={}), FloatModel.live(model).tensors))


def stored(path, subfolder=""):
    return find_model(Location(str(path), subfolder))
