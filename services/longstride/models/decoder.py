"""The causal language model: Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from longstride.models.layers import Context, Layer, Norm
from longstride.models.linear import Linear
from longstride.models.shape import Shape


class Decoder(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embed_tokens = Linear(shape.hidden, shape.vocab)
        self.layers = nn.ModuleList(Layer(shape, index) for index in range(shape.layers))
        self.norm = Norm(shape.hidden, shape.eps)
        self.lm_head = None if shape.tied else Linear(shape.hidden, shape.vocab)

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def forward(
        self, tokens: Tensor, context: Context, taps: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """The normalised last state, and the tapped ones.

        Tap j is the residual stream entering layer j; one past the last layer is the last state.
        """
        x, residual, tapped = F.embedding(tokens, self.embed_tokens.weight), None, {}
        for index, layer in enumerate(self.layers):
            x, residual, entering = layer(x, residual, context)
            if index in taps:
                tapped[index] = entering
        last = tapped[len(self.layers)] = self.norm.after_adding(x, residual)[0]
        return last, [tapped[tap] for tap in taps]
