"""What targets and draft heads have in common: decoder layers that a checkpoint fills."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn

from longstride.layers.args import LayerArgs
from longstride.layers.attention.base import Attention
from longstride.layers.forward_batch import ForwardBatch
from longstride.layers.kv_pool import CacheSpec
from longstride.layers.parallel import NO_TP, TensorParallel
from longstride.models.config import LayerSpec, ModelConfig
from longstride_kernels.elementwise.combine import GemmOutput, reduce_split_k
from longstride_kernels.gemm.fp8 import Matrix


class DecoderLayer(nn.Module):
    """A pre-norm layer. Each residual addition is left to the norm that follows it."""

    def __init__(self, spec: LayerSpec, args: LayerArgs) -> None:
        super().__init__()
        self.tp = args.tp
        self.input_layernorm = args.norm()
        self._attention_name = spec.attention.module_name
        self.add_module(self._attention_name, spec.attention.build(args))
        self.post_attention_layernorm = args.norm()
        self.mlp = spec.mlp.build(args)

    @property
    def attention(self) -> Attention:
        """The attention module, whatever the checkpoint calls it."""
        return cast(Attention, self._modules[self._attention_name])

    def forward(
        self, x: GemmOutput, residual: Tensor | None, batch: ForwardBatch
    ) -> tuple[GemmOutput, Tensor, Tensor]:
        """The input is `x + residual`. Returns the output as two such terms, then the input's sum.

        All are [T, hidden].
        """
        to_fp8 = self.attention.takes_fp8_input
        normed, layer_input = self.input_layernorm.fused_add(x, residual, to_fp8)
        return *self.forward_normed(normed, layer_input, batch), layer_input

    def forward_normed(
        self, normed: Matrix, residual: Tensor, batch: ForwardBatch
    ) -> tuple[GemmOutput, Tensor]:
        """Run the layer from just after its input norm, where EAGLE heads enter it."""
        x = self._all_reduce(self.attention(normed, batch))
        to_fp8 = self.mlp.takes_fp8_input
        normed, residual = self.post_attention_layernorm.fused_add(x, residual, to_fp8)
        return self._all_reduce(self.mlp(normed, batch)), residual

    def _all_reduce(self, x: GemmOutput) -> GemmOutput:
        return self.tp.all_reduce(reduce_split_k(x)) if self.tp.size > 1 else x


class Model(nn.Module):
    """Parameters are named as in the checkpoint, less `checkpoint_prefix`."""

    checkpoint_prefix = "model."  # before "layers." in the names that quantization_config uses

    def __init__(self, config: ModelConfig, tp: TensorParallel = NO_TP) -> None:
        super().__init__()
        self.config, self.tp = config, tp

    @classmethod
    def rename_tensor(cls, name: str) -> str | None:
        """Map a checkpoint's name, less any leading `model.`, to ours. None skips the tensor."""
        return name

    def layer_args(self, index: int) -> LayerArgs:
        config, prefix = self.config, f"{self.checkpoint_prefix}layers.{index}."
        return LayerArgs(
            index,
            prefix,
            config.hidden_size,
            config.rms_norm_eps,
            config.quantization,
            self.tp,
            config.zero_centered_norms,
        )

    def decoder_layers(self) -> Iterator[DecoderLayer]:
        return (module for module in self.modules() if isinstance(module, DecoderLayer))

    def cache_specs(self, dtype: torch.dtype) -> list[CacheSpec]:
        """Say what each layer keeps on this rank, when the model is served in `dtype`."""
        return [each.cache_spec(dtype) for each in self.modules() if isinstance(each, Attention)]

    def tied_weights(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint may hold, each with the one that is used in its place."""
        return {}
