"""Computes attention weights from the queries and keys, since flash attention never stores them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from engine.scheduler.work import Floats


class Scoring(NamedTuple):
    """How one layer turns the products of queries and keys into weights."""

    heads: int
    scale: float
    cap: float
    alibi: float  # This is the exponent of ALiBi's smallest slope, or 0.
    sinks: Floats | None  # Each head has one more score, whose weight goes to no key.

    def weights(
        self, queries: Floats, keys: np.ndarray, mask: np.ndarray, heads: Sequence[int] | None
    ) -> Floats:
        """Returns the weights by head, query and key. With sinks, they add up to less than 1.

        `queries` and `keys` have a row for each token. `mask` has the bias for each query and key.
        """
        own = torch.from_numpy(queries).view(len(queries), self.heads, -1).transpose(0, 1)
        size, picked = own.shape[2], slice(None) if heads is None else list(heads)
        groups = torch.from_numpy(keys).view(len(keys), -1, size).transpose(0, 1)
        if heads is not None:  # Neighbouring heads share their keys.
            own, groups = own[picked], groups[[head * len(groups) // self.heads for head in heads]]
        scores = own.reshape(len(groups), -1, size) @ groups.float().transpose(1, 2)
        scores = scores.view(len(own), len(queries), -1).mul_(self.scale)
        if self.cap:
            scores.div_(self.cap).tanh_().mul_(self.cap)
        biases = torch.from_numpy(mask).float()
        scores.addcmul_(torch.from_numpy(self._slopes()[picked])[:, None, None], biases)
        scores.masked_fill_(biases == -torch.inf, -torch.inf)  # A hidden key may hold anything.
        total = scores.logsumexp(2, keepdim=True)
        if self.sinks is not None:
            total = total.logaddexp(torch.from_numpy(self.sinks[picked])[:, None, None])
        return scores.sub_(total).exp_().numpy()

    def _slopes(self) -> Floats:
        """Returns each head's factor for the mask. Heads past a power of two get the slopes in between."""
        whole = 1 << (self.heads.bit_length() - 1)
        steps = np.concatenate([np.arange(whole) + 1, np.arange(self.heads - whole) + 0.5])
        slopes: Floats = np.exp2(-self.alibi * steps / whole, dtype=np.float32)
        return slopes
