"""A transformer whose samples are tokens. Those need nothing but its embedding to reach the first block."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from ...datasets.samples import TokenSample
from .transformer import Entrance, Transformer


class TextTransformer(Transformer):
    @property
    def can_stream(self) -> bool:
        """Whether its blocks are all of the model's, and need nothing but their own weights and their input."""
        return not self.table.position_bias and (self.table.causal or not self.table.rotary)

    def trial_tokens(self) -> TokenSample:
        ids = self.trial_ids()
        return TokenSample(ids, np.zeros_like(ids))

    def trial(self) -> Entrance:
        return self.enter([self.trial_tokens()])

    def run_trial(self) -> None:
        self.run_base(self.trial_tokens())

    def enter(self, samples: Sequence[TokenSample]) -> Entrance:
        """For samples of one length."""
        hidden = self.embed(samples)
        batch, tokens, _ = hidden.shape
        return Entrance(hidden, np.broadcast_to(np.arange(tokens), (batch, tokens)))

    @abstractmethod
    def embed(self, samples: Sequence[TokenSample]) -> np.ndarray:
        """The input of the first block, for samples of one length."""

    @abstractmethod
    def run_base(self, sample: TokenSample) -> None:
        """Calls the host's own forward pass of the base model."""

    @abstractmethod
    def finish(self, sample: TokenSample, hidden: np.ndarray) -> object:
        """The model's output, given what its last block made of the sample."""
