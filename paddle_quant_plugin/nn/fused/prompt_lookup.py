"""Prompt lookup: where a text has begun to repeat an earlier passage, the rest of that passage is a good guess."""

from collections.abc import Sequence

_KEY_TOKENS = 3
# By the tokens that have matched so far. A pass takes four rows at a time, and a wrong guess costs its share of one.
_DRAFT_LENGTHS = ((16, 11), (8, 7), (5, 3), (_KEY_TOKENS, 1))
_LONGEST_MATCH = _DRAFT_LENGTHS[0][0]


class PromptLookup:
    """It follows one text as that grows."""

    def __init__(self, prompt_ids: Sequence[int]) -> None:
        self._prompt_length = len(prompt_ids)
        self._text: list[int] = []
        self._after: dict[tuple[int, ...], int] = {}  # the latest place that followed these tokens
        self._source: int | None = None  # the place whose token is expected next
        for token in prompt_ids:
            self._add(token)

    def draft(self, written: Sequence[int]) -> list[int]:
        """What may follow the prompt and all that has been `written`."""
        for token in written[len(self._text) - self._prompt_length :]:
            self._add(token)
        if self._source is None:
            return []
        matched = self._matched(self._source)
        length = next((length for fewest, length in _DRAFT_LENGTHS if matched >= fewest), 0)
        return self._text[self._source : self._source + length]

    def _add(self, token: int) -> None:
        self._text.append(token)
        key = tuple(self._text[-_KEY_TOKENS:])
        if self._source is not None and self._text[self._source] == token:
            self._source += 1
        else:
            self._source = self._after.get(key)
        self._after[key] = len(self._text)

    def _matched(self, source: int) -> int:
        """How many of the latest tokens are the same as those before `source`."""
        most = min(source, _LONGEST_MATCH)
        differing = (back for back in range(most) if self._text[source - 1 - back] != self._text[-1 - back])
        return next(differing, most)
