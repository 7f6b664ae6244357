"""Runs a drafter as it is served, from many roots of a sequence at once.

A root is a position in an answer. Each depth is given the answer's true tokens before it, and sees
the target's states only before the root.
"""

import torch
from torch import Tensor

from longstride.drafters.dflash import DFlash
from longstride.drafters.eagle import Eagle3
from longstride.train.dense import DenseContext, Memory


def following(table: Tensor, roots: Tensor, depth: int) -> Tensor:
    """[sequences, roots, depth, ...]: the table's rows from each root on."""
    positions = roots[:, :, None] + torch.arange(depth, device=roots.device)
    sequences = torch.arange(len(table), device=roots.device)[:, None, None]
    return table[sequences, positions.clamp(max=table.shape[1] - 1)]


def rehearse(
    model: DFlash | Eagle3,
    rope: Tensor,
    tokens: Tensor,
    features: Tensor,
    roots: Tensor,
    depth: int,
) -> Tensor:
    """Logits [sequences, roots, depth, columns] for the tokens after each root."""
    length, count = tokens.shape[1], roots.shape[1]
    previous = following(tokens, roots, depth)
    before = torch.arange(length, device=roots.device) < roots[:, :, None]
    itself = torch.eye(count, dtype=torch.bool, device=roots.device).expand(len(roots), -1, -1)
    memory: Memory = {}
    whole = DenseContext(rope[:length], memory)

    if isinstance(model, DFlash):
        block = model.options.block
        model.extend(features, whole)
        visible = torch.cat([before, itself.repeat_interleave(block, 2)], 2)
        positions = (roots[:, :, None] + torch.arange(block, device=roots.device)).flatten(1)
        context = DenseContext(rope[positions], memory, visible.repeat_interleave(block, 1))
        states = model(model.block_tokens(previous[:, :, 0]).flatten(1), context)
        logits = model.logits(states.unflatten(0, roots.shape)[:, :, :depth])
        return logits + model.markov_head(previous) if model.markov_head else logits

    states = model(tokens.roll(-1, 1), model.project(features), whole)
    steps = [states.take_along_dim(roots[:, :, None] - 1, 1)]
    for step in range(1, depth):
        visible = torch.cat([before, *[itself] * step], 2)
        context = DenseContext(rope[roots + step - 1], memory, visible)
        steps.append(model(previous[:, :, step], model.next_features(steps[-1]), context))
    return model.logits(torch.stack(steps, 2))
