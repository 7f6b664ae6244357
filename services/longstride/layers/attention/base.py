"""What a kind of attention implements: a config, a module, and in kv_pool.py its cache."""

import abc
from typing import ClassVar

import torch
from torch import nn

from longstride.layers.args import LayerArgs
from longstride.layers.forward_batch import ForwardBatch
from longstride.layers.kv_pool import CacheSpec
from longstride.weights.sharding import Shard
from longstride_kernels.elementwise.combine import GemmOutput
from longstride_kernels.gemm.fp8 import Matrix


class Attention(nn.Module, abc.ABC):
    """The part of a decoder layer that mixes tokens, as one rank holds it."""

    activation_size: int  # an upper bound on the elements that a pass holds at once, for each token
    float32_parameters: ClassVar[tuple[str, ...]] = ()  # those that --dtype must not round

    def shards(self) -> dict[str, Shard]:
        """Say which part this rank holds of each divided parameter that is not a Linear's."""
        return {}

    @property
    def takes_fp8_input(self) -> bool:
        """Whether the norm before it should write FP8."""
        return False

    @abc.abstractmethod
    def cache_spec(self, dtype: torch.dtype) -> CacheSpec:
        """Say what this layer keeps, when the model is served in `dtype`."""

    @abc.abstractmethod
    def forward(self, x: Matrix, batch: ForwardBatch) -> GemmOutput:
        """Return this rank's term of the output. Both are [T, hidden].

        Draft tokens must change no lasting state: `Cache.commit` keeps those that are accepted.
        """


class AttentionConfig(abc.ABC):
    """One layer's settings, before sharding. A subclass is a frozen dataclass."""

    module_name: ClassVar[str] = "self_attn"  # in a checkpoint's layer
    is_recurrent: ClassVar[bool] = False  # whether it keeps a state in place of K and V

    @abc.abstractmethod
    def build(self, args: LayerArgs) -> Attention: ...
