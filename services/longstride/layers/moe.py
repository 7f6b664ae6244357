"""A mixture of experts. Every rank routes alike, and holds a shard of every expert."""

from dataclasses import dataclass

from torch import Tensor, nn

from longstride.layers.args import LayerArgs
from longstride.layers.forward_batch import ForwardBatch, PagedBatch
from longstride.layers.linear import Linear
from longstride.layers.mlp import GatedProjections, MLPConfig
from longstride_kernels.elementwise.combine import combine
from longstride_kernels.moe.route import route


@dataclass(frozen=True)
class MoEConfig:
    num_experts: int
    top_k: int  # experts for each token
    intermediate_size: int  # of one expert
    renormalize: bool  # whether the weights of a token's experts are scaled to sum to 1

    def build(self, args: LayerArgs) -> "MoE":
        return MoE(self, args)


class MoE(nn.Module):
    takes_fp8_input = False  # The router reads 16 bits.

    def __init__(self, config: MoEConfig, args: LayerArgs) -> None:
        super().__init__()
        self.config, self.hidden_size = config, args.hidden_size
        self.gate = Linear(args.hidden_size, config.num_experts)
        self.experts = GatedProjections(
            MLPConfig(config.intermediate_size), args, config.num_experts
        )

    @property
    def activation_size(self) -> int:
        """An upper bound on the elements that a pass holds at once, for each token."""
        one_expert = 2 * self.experts.intermediate_size + self.hidden_size
        return self.config.top_k * one_expert + 4 * self.config.num_experts

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """Return this rank's term of the output. Both are [..., hidden]."""
        tokens, top_k = x.flatten(0, -2), self.config.top_k
        # A padding token has the slot -1, and goes to no expert.
        slots = batch.layout.slot_mapping if isinstance(batch, PagedBatch) else None
        routes = route(self.gate(tokens), top_k, slots)
        inner = self.experts.gate_up_proj(tokens, gated=True, routes=routes)
        outputs = self.experts.down_proj(inner, routes=routes).view(len(tokens), top_k, -1)
        return combine(outputs, x.dtype, routes.topk_weights, self.config.renormalize).view(x.shape)
