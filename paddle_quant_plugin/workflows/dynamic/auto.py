"""Where the scheme `auto` starts on a dynamic-graph (eager) model: the fewest bits, which a search then adds to."""

from collections.abc import Collection
from dataclasses import replace

from ... import plugins
from ...numerics.schemes import Scheme
from ...numerics.weight import MIDDLE_BITS, PER_CHANNEL
from ...recipe import Recipe, is_auto, make_recipe, weight_scheme

_START = "w4a16"


def allowed_bits(recipe: Recipe) -> Collection[int]:
    """Returns the widths that a budget may give a layer, which are those of any format to export to."""
    return (4, *MIDDLE_BITS, 8) if recipe.export_to is None else plugins.lookup("exporters", recipe.export_to).bits


def resolve_auto(recipe: Recipe, is_language_model: bool) -> Recipe:
    """Fills in the options that `auto` chooses and the user has not."""
    if not is_auto(recipe):
        return recipe
    chosen: dict[str, object] = {"algorithm": plugins.lookup("schemes", _START).algorithm}
    if recipe.export_to is None:
        # An encoder often passes at its start, which is smallest without groups. In a language model they pay.
        chosen |= {"rotate": True, "group_size": None if is_language_model else PER_CHANNEL}
    elif scheme := plugins.lookup("exporters", recipe.export_to).options.get("scheme"):
        return make_recipe(recipe, scheme=recipe.scheme.lower().replace("auto", scheme))
    unset = {name: each for name, each in chosen.items() if getattr(recipe, name) == Recipe.model_fields[name].default}
    return make_recipe(recipe, **unset)


def starting_scheme(recipe: Recipe) -> Scheme | None:
    """Returns the scheme that the layers are planned by."""
    if not is_auto(recipe):
        return weight_scheme(recipe)
    # Other engines take 4-bit weights only with float activations.
    return replace(plugins.lookup("schemes", _START), weight_only=recipe.export_to is not None)
