"""RoBERTa and XLM-RoBERTa: BERT, with positions that count on from that of the padding token."""

import numpy as np
from numpy.typing import NDArray

from stoker.models.families.config import Count
from stoker.runtimes.native.architectures import bert


class Config(bert.Config, kw_only=True):
    renames = bert.Config.renames | {r"^roberta\.": ""}
    unused = ("lm_head", "pooler")
    head = ("classifier.dense", "tanh", "classifier.out_proj")
    marks_pairs = False

    pad_token_id: Count = 1

    @property
    def longest_context(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def positions(self, tokens: list[int]) -> NDArray[np.int64]:
        counted = np.array(tokens) != self.pad_token_id
        return np.asarray(np.cumsum(counted) * counted + self.pad_token_id, np.int64)
