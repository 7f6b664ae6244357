"""The causal language model: Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from longstride.layers.linear import Linear
from longstride.layers.parallel import NO_TP, TensorParallel
from longstride.models.config import ModelConfig
from longstride.models.layers import Context, Layer, Norm
from longstride.weights.sharding import Split


class Decoder(nn.Module):
    def __init__(self, whole: ModelConfig, ranks: TensorParallel = NO_TP) -> None:
        super().__init__()
        self.ranks, self.split = ranks, Split(whole, ranks)
        shape = self.config = self.split.shape  # of this rank's shard
        self.embed_tokens = Linear(shape.hidden, shape.vocab)
        self.layers = nn.ModuleList(Layer(shape, i, ranks=ranks) for i in range(shape.layers))
        self.norm = Norm(shape.hidden, shape.eps)
        self.lm_head = None if shape.tied else Linear(shape.hidden, shape.vocab)

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def forward(
        self, tokens: Tensor, context: Context, aux_layers: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """The normalised last state, and the tapped ones.

        Tap j is the residual stream entering layer j; one past the last layer is the last state.
        """
        table, residual, tapped = self.embed_tokens.weight, None, {}
        if self.ranks.rank:
            x = table.new_empty(*tokens.shape, self.config.hidden)
        else:
            x = F.embedding(tokens, table)
        self.ranks.broadcast(x)
        for index, layer in enumerate(self.layers):
            x, residual, entering = layer(x, residual, context)
            if index in aux_layers:
                tapped[index] = entering
        last = tapped[len(self.layers)] = self.norm(x, residual)
        return last, [tapped[tap] for tap in aux_layers]
