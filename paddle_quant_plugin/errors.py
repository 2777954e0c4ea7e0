"""The errors that users see."""

from collections.abc import Sequence


class QuantizationError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class ForwardError(QuantizationError):
    """A model's forward pass raised on inputs that we made for it."""


class UnfinishedError(QuantizationError):
    """Quantization stopped early. The transformer blocks that it finished are valid, and are kept for resuming."""


class BudgetError(UnfinishedError):
    """No attempt met the user's limit, `max_drop` or `max_size`. `report` holds the best attempt's figures."""

    def __init__(self, message: str, report: dict | None = None) -> None:
        super().__init__(message)
        self.report = report


def list_names(names: Sequence[str], limit: int = 8) -> str:
    """Lists the first `limit` names for a message, and then says how many more there are."""
    listed = ", ".join(names[:limit])
    return listed if len(names) <= limit else f"{listed} and {len(names) - limit} more"
