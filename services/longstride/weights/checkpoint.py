"""Matches a checkpoint's tensors to those that a model needs, and names whatever does not fit."""

import re
from collections.abc import Iterator, Mapping

from torch import Tensor

from longstride.errors import SetupError
from longstride.weights.quantization.base import QuantizationConfig, Weight

EMBEDDING, LM_HEAD = "embed_tokens.weight", "lm_head.weight"
_EXPERT_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_scale_inv|_scale)?")
# Scales that were calibrated for activations and the KV cache. Neither needs them: activations
# are scaled token by token as they come, and attention is not quantized.
CALIBRATION = re.compile(
    r"[._](input|output|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point)$"
)


def match_tensors(
    needed: Mapping[str, Weight],
    tensors: Mapping[str, Tensor],
    quantization: QuantizationConfig | None,
    name: str,
) -> Iterator[tuple[str, Weight]]:
    """Yield the source of each needed weight, read on demand. Any mismatch is an error at once.

    Errors call the model `name`.
    """
    tensors = _standardize(tensors, quantization)
    if LM_HEAD in tensors.keys() - needed.keys():  # A tied table may have either name.
        tensors.setdefault(EMBEDDING, tensors[LM_HEAD])
    quantized = {
        key: names
        for key in needed
        if quantization and (names := quantization.stored_names(key, tensors))
    }
    wanted = {stored for key in needed for stored in quantized.get(key, [key])}
    # Some checkpoints hold RoPE tables, or a copy of a head that is tied to the embedding.
    optional = {key for key in tensors if key == LM_HEAD or "rotary_emb" in key}
    if quantization:
        optional |= quantization.stored_names(LM_HEAD, tensors)
    for problem, keys in [
        ("lacks", wanted - tensors.keys()),
        ("has unexpected", tensors.keys() - wanted - optional),
    ]:
        if keys:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            if not quantization and any("weight_scale" in key for key in keys):
                more += "; it is quantized, but its config.json has no quantization_config"
            raise SetupError(f"{name} {problem} tensors: {', '.join(sorted(keys)[:3])}{more}")
    for key, weight in needed.items():
        if quantization and key in quantized:
            problem = quantization.mismatch(key, tensors, weight.shape)
        else:
            problem = _mismatch(tensors[key], weight, quantization)
        if problem:
            raise SetupError(f"{name}: {key} {problem}")
    return (
        (
            key,
            quantization.read(key, tensors) if quantization and key in quantized else tensors[key],
        )
        for key in needed
    )


def _mismatch(tensor: Tensor, needed: Weight, quantization: QuantizationConfig | None) -> str:
    """Say why a tensor that is not stored quantized cannot fill `needed`. Empty if it can."""
    if tensor.shape != needed.shape:
        return f"has shape {list(tensor.shape)}, but {list(needed.shape)} is needed"
    floating = not isinstance(needed, Tensor) or needed.is_floating_point()
    if tensor.is_floating_point() != floating or (floating and tensor.element_size() == 1):
        return f"cannot have the type {tensor.dtype}"
    if quantization and not isinstance(needed, Tensor) and not quantization.on_load:
        return f"is {tensor.dtype}, but quantization_config says that it is {needed.scheme}"
    return ""


def _standardize(
    tensors: Mapping[str, Tensor], quantization: QuantizationConfig | None
) -> dict[str, Tensor]:
    """Return views with one matrix for each expert, without the calibration scales."""
    found: dict[str, Tensor] = {}
    for key, tensor in (quantization.standardize(tensors) if quantization else tensors).items():
        if stack := _EXPERT_STACK.fullmatch(key):
            found |= _unstack(stack, tensor)
        elif not CALIBRATION.search(key):
            found[key] = tensor
    return found


def _unstack(name: re.Match[str], stack: Tensor) -> dict[str, Tensor]:
    """transformers 5 can save a layer's experts as it holds them: [experts, outputs, inputs]."""
    owner, projection, suffix = name.groups("")
    parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
    if stack.dim() != 3:
        raise SetupError(f"{name[0]} has shape {list(stack.shape)}, but is a stack of matrices")
    # One scale may cover both halves.
    pieces = stack.tensor_split(len(parts), dim=1) if stack.shape[1] > 1 else [stack] * len(parts)
    return {
        f"{owner}.{expert}.{part}.weight{suffix}": matrix
        for part, piece in zip(parts, pieces, strict=True)
        for expert, matrix in enumerate(piece)
    }
