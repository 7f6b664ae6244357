"""The training text, and its form on disk."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Answer:
    tokens: np.ndarray  # the prompt, then the answer
    start: int  # where the answer begins
    temperature: float
    held_out: bool


def all_tokens(answers: list[Answer]) -> Tensor:
    return torch.from_numpy(np.concatenate([np.zeros(0, np.int32), *(a.tokens for a in answers)]))


def pack_answers(answers: list[Answer]) -> dict[str, Any]:
    facts = [(len(a.tokens), a.start, a.temperature, a.held_out) for a in answers]
    return {"tokens": all_tokens(answers), "facts": torch.tensor(facts).view(-1, 4)}


def unpack_answers(saved: dict[str, Any]) -> list[Answer]:
    facts = saved["facts"].tolist()
    pieces = saved["tokens"].split([int(size) for size, *_ in facts])
    return [
        Answer(tokens.numpy(), int(start), temperature, bool(held_out))
        for tokens, (_, start, temperature, held_out) in zip(pieces, facts, strict=False)
    ]
