"""Search notes: embeddings find the candidates, and a reranker orders them."""

import stoker

QUESTION = "When do owls look for food?"
NOTES = [
    "Bread rises because of yeast.",
    "Owls hunt at night.",
    "Owls nest in hollow trees.",
    "The train leaves at six.",
]

with stoker.load("sentence-transformers/all-MiniLM-L6-v2") as embedder:
    vectors = embedder.embed([QUESTION, *NOTES]).vectors
candidates = [NOTES[index] for index in (vectors[1:] @ vectors[0]).argsort()[-2:]]

with stoker.load("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    for position, score in reranker.rerank(QUESTION, candidates):
        print(f"{score:.3f} {candidates[position]}")
