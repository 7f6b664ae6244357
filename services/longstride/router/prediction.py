"""Counts how much of a predicted output came true."""

from collections import Counter
from collections.abc import Iterator, Sequence

# Shorter matches happen by chance in any two texts.
MATCH_TOKENS = 4


def accepted_tokens(prediction: Sequence[int], output: Sequence[int]) -> int:
    """The prediction's tokens that lie in a stretch of MATCH_TOKENS which the output repeats."""
    width = min(MATCH_TOKENS, len(prediction))
    unused = Counter(_stretches(output, width))
    accepted = covered = 0
    for start, stretch in enumerate(_stretches(prediction, width)):
        if unused[stretch]:
            unused[stretch] -= 1
            accepted += start + width - max(start, covered)
            covered = start + width
    return min(accepted, len(output))


def _stretches(tokens: Sequence[int], width: int) -> Iterator[tuple[int, ...]]:
    return zip(*(tokens[offset:] for offset in range(width)), strict=False)
