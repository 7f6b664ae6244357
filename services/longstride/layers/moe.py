"""A mixture of experts. Every rank routes alike, and holds a shard of every expert."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from longstride.layers.args import LayerArgs
from longstride.layers.forward_batch import ForwardBatch, PagedBatch
from longstride.layers.linear import Linear
from longstride.layers.mlp import GatedProjections, MLPConfig, linear_methods
from longstride_kernels.elementwise.combine import SharedGate, combine
from longstride_kernels.moe.route import route


@dataclass(frozen=True)
class MoEConfig:
    num_experts: int
    top_k: int  # experts for each token
    intermediate_size: int  # of one expert
    renormalize: bool  # whether the weights of a token's experts are scaled to sum to 1
    # Of the shared expert, which every token gets under a sigmoid gate of its own. 0 for none.
    shared_intermediate_size: int = 0

    def build(self, args: LayerArgs) -> "MoE":
        return MoE(self, args)


class MoE(nn.Module):
    """A shared expert joins the stack of routed ones, where it costs no launch.

    It is an MLP of its own only if it differs from them in width or quantization.
    """

    takes_fp8_input = False  # The router reads 16 bits.

    def __init__(self, config: MoEConfig, args: LayerArgs) -> None:
        super().__init__()
        self.config, self.hidden_size = config, args.hidden_size
        self.gate = Linear(args.hidden_size, config.num_experts)
        width, shared_width = config.intermediate_size, config.shared_intermediate_size
        routed = [f"mlp.experts.{expert}" for expert in range(config.num_experts)]
        shared = ["mlp.shared_expert"]
        self.stacks_shared_expert = shared_width == width and (
            linear_methods(args, shared) == linear_methods(args, routed)
        )
        owners = routed + shared if self.stacks_shared_expert else routed
        self.experts = GatedProjections(MLPConfig(width), args, owners, config.num_experts)
        self.shared_expert = None
        if shared_width and not self.stacks_shared_expert:
            self.shared_expert = GatedProjections(MLPConfig(shared_width), args, shared)
        self.shared_expert_gate = Linear(args.hidden_size, 1) if shared_width else None

    @property
    def activation_size(self) -> int:
        """An upper bound on the elements that a pass holds at once, for each token."""
        one_expert = 2 * self.experts.intermediate_size + self.hidden_size
        num_pairs = self.config.top_k + self.stacks_shared_expert
        size = num_pairs * one_expert + 4 * self.config.num_experts
        if self.shared_expert:  # Its output is joined to a copy of the others'.
            size += 4 * self.shared_expert.intermediate_size + (num_pairs + 2) * self.hidden_size
        return size

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """Return this rank's term of the output. Both are [..., hidden]."""
        tokens, config = x.flatten(0, -2), self.config
        # A padding token has the slot -1, and goes to no expert.
        slots = batch.layout.slot_mapping if isinstance(batch, PagedBatch) else None
        routes = route(self.gate(tokens), config.top_k, slots, self.stacks_shared_expert)
        inner = self.experts.gate_up_proj(tokens, gated=True, routes=routes)
        outputs = self.experts.down_proj(inner, routes=routes).unflatten(0, (len(tokens), -1))
        if shared := self.shared_expert:
            shared_output = shared.down_proj(shared.gate_up_proj(tokens, gated=True))
            outputs = torch.cat([outputs, shared_output[:, None]], 1)
        gate = self.shared_expert_gate
        shared_gate = SharedGate(tokens, gate.weight) if gate else None
        out = combine(outputs, x.dtype, routes.topk_weights, config.renormalize, shared_gate)
        return out.view(x.shape)
