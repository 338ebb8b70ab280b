"""Decoders that rerank by answering a fixed prompt, which their older checkpoints do not hold."""

from typing import NamedTuple


class PromptedReranker(NamedTuple):
    name: str  # a regular expression; nothing else tells such a checkpoint from a chat model's
    template: str
    answers: tuple[str, str] = ("yes", "no")  # for a relevant document, and for any other


_QWEN3 = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
RERANKERS = {"qwen3": PromptedReranker("(?i)qwen3[-_ ]reranker", _QWEN3)}  # by `model_type`
