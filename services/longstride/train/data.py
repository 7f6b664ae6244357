"""Turns answers into batches: the target's hidden states, and its distribution at each position."""

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longstride.layers.forward_batch import DenseBatch
from longstride.layers.rotary import RopeTables
from longstride.models.decoder import Decoder
from longstride.train.answers import Answer
from longstride.worker.device import upload
from longstride.worker.memory import free_host_memory
from longstride_kernels.sampling.gumbel_topk import gumbel_topk
from longstride_kernels.tables import BRANCHES, Requests

# A greedy answer's labels are sharpened towards its choices, but keep some of the runners-up.
GREEDY_LABEL_TEMPERATURE = 0.5


class TrainBatch(NamedTuple):
    tokens: Tensor  # [sequences, length]
    starts: Tensor  # [sequences, 1] where each answer begins
    ends: Tensor  # [sequences, 1] where it ends
    aux_hidden: Tensor  # [sequences, length, len(aux_layers) * hidden] the target's states
    labels: Tensor  # [sequences, length, BRANCHES] the target's likeliest next tokens
    probabilities: Tensor  # [sequences, length, BRANCHES] of the labels, summing to 1


def _padded_length(answer: Answer) -> int:
    """Round up to one of a few lengths, since each needs a CUDA graph."""
    step = 64 if len(answer.tokens) <= 512 else 256
    return -(-len(answer.tokens) // step) * step


def group_by_length(answers: list[Answer], tokens: int, fill: bool) -> Iterator[list[Answer]]:
    """Yield groups of one padded length and about `tokens` tokens. `fill` tops up with repeats."""
    for length, alike in itertools.groupby(sorted(answers, key=_padded_length), _padded_length):
        group, size = list(alike), max(tokens // length, 1)
        source = itertools.cycle(group) if fill else iter(group)
        for _ in range(0, len(group), size):
            yield list(itertools.islice(source, size))


class Teacher:
    """Runs the target over answers, to give the drafter its inputs and its labels."""

    def __init__(
        self, target: Decoder, aux_layers: tuple[int, ...], requests: Requests, context: int
    ) -> None:
        """The last row of `requests` must be greedy, so that `gumbel_topk` adds no noise."""
        self._target, self._aux_layers, self._requests = target, aux_layers, requests
        self._device = target.head.device
        self._rope = RopeTables(context, self._device)

    def epochs(self, groups: list[list[Answer]], shuffler: random.Random) -> Iterator[TrainBatch]:
        """Yield batches without end. Those that fit in half of the free memory are made once."""
        on_gpu = self._device.type == "cuda"
        room = (torch.cuda.mem_get_info()[0] if on_gpu else free_host_memory()) // 2
        cached: dict[int, TrainBatch] = {}
        while True:
            for index in shuffler.sample(range(len(groups)), len(groups)):
                batch = cached.get(index) or self.make_batch(groups[index])
                if index not in cached and room > 0:
                    cached[index] = batch
                    room -= sum(tensor.nbytes for tensor in batch)
                yield batch

    @torch.no_grad()
    def make_batch(self, answers: list[Answer]) -> TrainBatch:
        length = max(map(_padded_length, answers))
        table = np.zeros((len(answers), length + 3), np.int64)  # One upload carries it all.
        for row, answer in zip(table, answers, strict=True):
            row[: len(answer.tokens)] = answer.tokens
            row[length:] = answer.start, len(answer.tokens), 1000 * answer.temperature
        uploaded = upload(table, torch.empty(table.shape, dtype=torch.int64, device=self._device))
        tokens, starts, ends, temperature_x1000 = uploaded.split([length, 1, 1, 1], dim=1)

        batch = DenseBatch(self._rope, torch.arange(length, device=self._device))
        final, aux = self._target(tokens, batch, self._aux_layers)
        logits = self._target.compute_logits(final.flatten(0, 1))
        greedy = tokens.new_full(
            [len(logits)], len(self._requests.num_computed_tokens) - 1, dtype=torch.int32
        )
        top_tokens, scores = gumbel_topk(logits, self._requests, greedy, greedy, BRANCHES)
        temperature = (temperature_x1000 / 1000).clamp(min=GREEDY_LABEL_TEMPERATURE)[:, :, None]
        probabilities = (scores.view(*tokens.shape, -1) / temperature).softmax(-1).nan_to_num()
        labels = top_tokens.view(*tokens.shape, -1).clamp(min=0).long()
        return TrainBatch(tokens, starts, ends, torch.cat(aux, -1), labels, probabilities)
