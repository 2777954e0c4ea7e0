"""The role of each model in an OCR pipeline."""

import enum


class Role(enum.Enum):
    """A model's part in reading a page."""

    PAGE_ORIENTATION = enum.auto()
    UNWARPING = enum.auto()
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
    def suits_built_in_pages(self) -> bool:
        """Returns whether our built-in calibration pages suit the model.

        They hold no seals, formulas, figures or folds.
        """
        return self.reads_lines or self in (Role.PAGE_ORIENTATION, Role.TEXT_DETECTION)

    @property
    def cuts_out_text(self) -> bool:
        """Returns whether the model's output matters only through the crops that the text recognizer then reads."""
        return self in (Role.UNWARPING, Role.TEXT_DETECTION, Role.SEAL_DETECTION)

    @property
    def quarter_turns(self) -> tuple[int, ...]:
        """Returns the rotations of its input that the model must tell apart, in quarter turns."""
        return {Role.PAGE_ORIENTATION: (0, 1, 2, 3), Role.LINE_ORIENTATION: (0, 2)}.get(self, (0,))
