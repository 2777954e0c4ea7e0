"""The arguments and the result of `generate`, which PaddleX has copied from PaddleNLP."""

from collections.abc import Callable, Sequence

import paddle

TokenIds = int | Sequence["TokenIds"] | None
IdsAndScores = tuple[paddle.Tensor, paddle.Tensor]

NO_TOKEN = -1  # as the end token, it keeps a text from ending


def flat_ids(ids: TokenIds) -> list[int]:
    if isinstance(ids, Sequence):
        return [token for each in ids for token in flat_ids(each)]
    return [] if ids is None else [ids]


class TokenNotifier:
    """A streamer that only tells that a token has come."""

    def __init__(self, on_token: Callable[[], None]) -> None:
        self._on_token = on_token

    def put(self, tokens: paddle.Tensor) -> None:
        self._on_token()

    def end(self) -> None:
        pass
