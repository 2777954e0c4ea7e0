"""Quantizes with algorithms that do harm on purpose, and scores an embedder's retrieval."""

import contextlib
from functools import partial
from pathlib import Path

import numpy as np

import paddle_quant_plugin as pq
from paddle_quant_plugin import plugins
from paddle_quant_plugin.cli.app import main


def _add_noise(share: float, random: np.random.Generator, problem: pq.Problem, grid: object) -> object:
    """Rounds to nearest after adding noise, as a share of each output's root mean square."""
    spread = share * np.sqrt(np.square(problem.weight).mean(0))
    noise = random.standard_normal(problem.weight.shape, np.float32)
    return problem.rounded(problem.weight + spread * noise, grid)


class _Damager:
    """A plugin with the algorithm `noise`."""

    def __init__(self, share: float, seed: int) -> None:
        self._round = partial(_add_noise, share, np.random.default_rng(seed))

    @pq.hookimpl
    def paddle_quant_algorithms(self) -> list[pq.Algorithm]:
        return [pq.Algorithm("noise", round=self._round)]


def quantize(share: float, seed: int, *arguments: object) -> None:
    """Runs the command `quantize`, which then also takes `--algorithm noise`."""
    plugins.manager().register(_Damager(share, seed))
    with contextlib.suppress(SystemExit):
        main(["quantize", *map(str, arguments)])


def retrieve(model: Path, is_float: bool, queries: list[str], passages: list[str]) -> np.ndarray:
    """Returns the passage that an embedder with mean pooling finds for each query."""
    import paddle
    from paddlenlp.transformers import AutoModel, AutoTokenizer

    # PaddleNLP reads Hugging Face's file only with `quantize`. This rounds one vector, which every token adds.
    as_float = {"quantize": {"scheme": "w8a16", "include": "token_type_embeddings"}}
    encoder = AutoModel.from_pretrained(str(model), **(as_float if is_float else {}))
    tokenizer = AutoTokenizer.from_pretrained(str(model))

    @paddle.no_grad()
    def embed(text: str) -> np.ndarray:
        vector = (
            encoder(paddle.to_tensor([tokenizer(text, max_length=256, truncation=True)["input_ids"]]))[0][0]
            .numpy()
            .mean(0)
        )
        return vector / np.linalg.norm(vector)

    return (np.array(list(map(embed, queries))) @ np.array(list(map(embed, passages))).T).argmax(1)
