"""Prompt lookup: where a text has begun to repeat an earlier passage, the rest of that passage is a good guess."""

from collections.abc import Sequence

_KEY_TOKENS = 3
# Pairs of the tokens that have matched so far, and of the draft tokens for such a match.
# A pass takes four rows at a time, and a wrong guess costs its share of one.
_DRAFT_LENGTHS = ((16, 11), (8, 7), (5, 3), (_KEY_TOKENS, 1))
_MAX_MATCH = _DRAFT_LENGTHS[0][0]


class PromptLookup:
    """Prompt lookup for one growing text: where it repeats an earlier passage, the rest of that is a good draft."""

    def __init__(self, prompt_ids: Sequence[int]) -> None:
        self._prompt_length = len(prompt_ids)
        self._text: list[int] = []
        self._after: dict[tuple[int, ...], int] = {}  # the latest index that followed these tokens
        self._source: int | None = None  # the index of the token that is expected next
        for token in prompt_ids:
            self._add(token)

    def draft(self, generated: Sequence[int]) -> list[int]:
        """Returns the draft tokens that may follow the prompt and all tokens `generated` so far."""
        for token in generated[len(self._text) - self._prompt_length :]:
            self._add(token)
        if self._source is None:
            return []
        matched = self._match_length(self._source)
        length = next((length for min_matched, length in _DRAFT_LENGTHS if matched >= min_matched), 0)
        return self._text[self._source : self._source + length]

    def _add(self, token: int) -> None:
        self._text.append(token)
        key = tuple(self._text[-_KEY_TOKENS:])
        if self._source is not None and self._text[self._source] == token:
            self._source += 1
        else:
            self._source = self._after.get(key)
        self._after[key] = len(self._text)

    def _match_length(self, source: int) -> int:
        """Returns how many of the latest tokens equal those before the index `source`."""
        limit = min(source, _MAX_MATCH)
        differing = (back for back in range(limit) if self._text[source - 1 - back] != self._text[-1 - back])
        return next(differing, limit)
