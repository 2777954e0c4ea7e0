"""Measures the activation grids of convolutions, and finds the batch norms that fold into them."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from ..checkpoints.encoding import encode_grids
from ..checkpoints.float_model import FloatModel
from ..manifest import Manifest
from ..nn.conv_fusion import find_conv_fusions
from ..nn.surgery import walk_layers
from ..numerics.observers import Observer
from ..runtime.progress import track
from ..runtime.threads import paddle_threads
from .batches import Forward, blaming_the_batch
from .layer_ranges import LayerRanges
from .parts import Part
from .static_steps import unreached


def static_convolutions(manifest: Manifest) -> list[str]:
    return [
        name for name, spec in manifest.layers.items() if spec.kind == "convolution" and spec.activations == "static"
    ]


def measure_grids(float_model: FloatModel, manifest: Manifest, batches: Sequence[Forward], observer: Observer) -> Part:
    """One pass through the whole float model. It also fills `manifest.batch_norms`."""
    names = static_convolutions(manifest)
    layers = dict(walk_layers(float_model.model))
    with float_model.loaded(float_model.tensors), paddle_threads():
        with blaming_the_batch(1):
            wires = find_conv_fusions(float_model.model, batches[0], names)
        with contextlib.closing(LayerRanges({name: layers[name] for name in names})) as ranges:
            ranges.follow(wires, layers)
            for number, forward in enumerate(track(batches, "Measuring ranges"), 1):
                with blaming_the_batch(number):
                    forward()

    part = Part()
    for name in names:
        if not ranges.inputs[name].samples:
            raise unreached(name)
        grids = ranges.grids(name, observer)
        wire = wires.get(name)
        if wire and wire.reader:
            grids = replace(grids, output=ranges.inputs[wire.reader].grid(observer))
        if wire and wire.norm:
            manifest.batch_norms[name] = wire.norm
        part.tensors |= encode_grids(name, grids)
    return part
