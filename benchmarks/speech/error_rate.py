"""Word error rates, which ignore case and punctuation."""

import re
from itertools import groupby

import jiwer


def normalized(text):
    return " ".join(re.findall(r"\w+(?:'\w+)*", text.lower()))


def word_error_rate(reference, transcript):
    """Returns the substitutions, deletions and insertions for each 100 words of the reference."""
    return 100 * jiwer.wer(normalized(reference), normalized(transcript))


def differences(reference, transcript):
    """Yields the reference's words and the transcript's, for each place where they differ."""
    aligned = jiwer.process_words(normalized(reference), normalized(transcript))
    for equal, group in groupby(aligned.alignments[0], lambda chunk: chunk.type == "equal"):
        if not equal:
            chunks = list(group)
            expected = aligned.references[0][chunks[0].ref_start_idx : chunks[-1].ref_end_idx]
            yield " ".join(expected), " ".join(aligned.hypotheses[0][chunks[0].hyp_start_idx : chunks[-1].hyp_end_idx])
