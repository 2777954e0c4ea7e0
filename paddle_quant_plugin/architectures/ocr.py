"""The role of each model in an OCR pipeline."""

import enum


class Role(enum.Enum):
    """A model's part in reading a page."""

    PAGE_ORIENTATION = enum.auto()
    UNWARPING = enum.auto()
    LAYOUT = enum.auto()
    TEXT_DETECTION = enum.auto()
    SEAL_DETECTION = enum.auto()
    LINE_ORIENTATION = enum.auto()
    TEXT_RECOGNITION = enum.auto()
    OTHER = enum.auto()

    @property
    def reads_lines(self) -> bool:
        """Returns whether the model's input is a crop of one line of text."""
        return self in (Role.LINE_ORIENTATION, Role.TEXT_RECOGNITION)

    @property
    def shows_in_text(self) -> bool:
        """Returns whether all that the model does shows in the text that its pipeline reads."""
        return self not in (Role.LAYOUT, Role.OTHER)

    def suits_built_in_pages(self, scales_as_it_runs: bool) -> bool:
        """Returns whether the model can be calibrated and checked on our built-in pages.

        They hold no seals or formulas. They hold no figures or folds either, so the models that look for those must
        not take their activations' ranges from them.
        """
        if self in (Role.UNWARPING, Role.LAYOUT):
            return scales_as_it_runs
        return self.reads_lines or self in (Role.PAGE_ORIENTATION, Role.TEXT_DETECTION)

    @property
    def quarter_turns(self) -> tuple[int, ...]:
        """Returns the rotations of its input that the model must tell apart, in quarter turns."""
        return {Role.PAGE_ORIENTATION: (0, 1, 2, 3), Role.LINE_ORIENTATION: (0, 2)}.get(self, (0,))
