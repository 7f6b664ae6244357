"""Upper estimates of the memory that a round works in: activations, scratch, logits and tables."""

import torch

from longstride.drafters.base import Drafter
from longstride.models.base import Model
from longstride.models.decoder import Decoder
from longstride.v1.job_pb2 import Replica
from longstride.worker.future_map import entry_capacity, position_capacity


def _pass_bytes(model: Model, dtype: torch.dtype, tokens: int, draft_tokens: int) -> int:
    """An upper estimate of one forward pass's activations, and of its scratch."""
    layers = model.decoder_layers()
    sizes = (layer.attention.activation_size + layer.mlp.activation_size for layer in layers)
    widest = max(sizes, default=0)
    scratch = draft_tokens * sum(spec.bytes_per_draft_token for spec in model.cache_specs(dtype))
    return 2 * tokens * widest * dtype.itemsize + scratch


def target_buffer_bytes(replica: Replica, model: Decoder, dtype: torch.dtype) -> int:
    entries = entry_capacity(replica)
    total = _pass_bytes(model, dtype, replica.max_batch_tokens, replica.max_logit_rows)
    # Logits, two copies of them for logprobs, and token counts for penalties.
    total += (3 * replica.max_logit_rows + entries) * len(model.head) * 4
    # Both workers' FutureMaps: three rows of tokens and two page tables for each request.
    per_position = 3 * 4 + 2 * 4 // replica.page_size + 1
    return total + (entries + 16) * position_capacity(replica) * per_position


def drafter_buffer_bytes(replica: Replica, drafter: Drafter, dtype: torch.dtype) -> int:
    limits, target = drafter.limits(replica.device_type == "cuda"), drafter.target
    draft_tokens = replica.max_trees * limits.scratch
    total = _pass_bytes(
        drafter.model, dtype, max(replica.max_batch_tokens, draft_tokens), draft_tokens
    )
    aux_hidden = 5 * replica.max_batch_tokens * len(drafter.aux_layers) * target.hidden_size
    logits = 3 * replica.max_trees * limits.logit_rows * drafter.vocab_size
    return total + (aux_hidden + logits) * dtype.itemsize
