"""The verbs that use a result without its float model: `inspect` and `generate`."""

from collections.abc import Callable, Iterator

from ..evaluation.report import Report
from ..runtime.devices import choose_device, placed
from .dynamic.checkpoint import Generated, Request, find_checkpoint
from .hosts import Location, find_model, host_of


def inspect_result(location: Location) -> Report:
    with placed("cpu"):
        return find_model(location).inspect()


def generate_text(
    location: Location, request: Request, device: str, write: Callable[[str], object]
) -> Iterator[Generated]:
    with placed(choose_device(device, host_of(location).default_device)):
        yield from find_checkpoint(location, ", which generates no text.").generate(request, write)
