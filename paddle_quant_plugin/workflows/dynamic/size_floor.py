"""Refuses a `max_size` that even the plain model would exceed, before any work is done."""

from ...checkpoints import encoding
from ...checkpoints.float_model import FloatModel
from ...checkpoints.lazy_tensors import header_bytes
from ...errors import BudgetError
from ...evaluation.report import Budget, Size
from ...evaluation.text import pluralize, size_text
from ...manifest import Manifest
from ...nn.surgery import tensor_aliases
from ...recipe import Recipe, is_auto
from .building import describe_manifest


def require_reachable_size(manifest: Manifest, float_model: FloatModel, recipe: Recipe, float_bytes: int) -> None:
    if recipe.max_size is None:
        return
    parts = _count_bytes(manifest, float_model)
    floor = sum(parts.values())
    if floor <= recipe.max_size:
        return
    causes = ", ".join(
        f"{size_text(parts[name])} {name}" for name in sorted(parts, key=parts.__getitem__, reverse=True)
    )
    remedy = "Allow more, or choose a smaller model." if is_auto(recipe) else "Allow more, or try --scheme auto."
    report = describe_manifest(manifest, Size.from_bytes(floor, float_bytes))
    report.budget = Budget(max_drop=recipe.max_drop, max_size=recipe.max_size, met=False, raised=[], drop=None)
    raise BudgetError(
        f"The smallest result of {recipe.scheme} takes {size_text(floor)}, over --max-size "
        f"{size_text(recipe.max_size)}: {causes}. {remedy}",
        {"fidelity": None} | report.as_json(),
    )


def _count_bytes(manifest: Manifest, float_model: FloatModel) -> dict[str, int]:
    """Returns the bytes of the planned model, by what they are for."""
    parts = {}
    stored = {name: spec for name, spec in manifest.layers.items() if not spec.tied_to}
    for bits in {spec.format.bits for spec in stored.values()}:
        sizes = [
            spec.stored_bytes + (2 if spec.format.symmetric else 3) * header_bytes(encoding.weight_name(name))
            for name, spec in stored.items()
            if spec.format.bits == bits
        ]
        parts[f"for {pluralize(len(sizes), 'layer')} in {bits} bits"] = sum(sizes)
    quantized = set(map(encoding.weight_name, manifest.layers))
    in_float = [names[0] for names in tensor_aliases(float_model.model) if quantized.isdisjoint(names)]
    parts["for what stays in float"] = sum(
        encoding.encode_float(float_model.read(name)).nbytes + header_bytes(name)
        for name in in_float
        if name in float_model.tensors
    )
    return parts
