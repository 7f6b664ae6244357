"""DSpark: DFlash with a Markov head, by which the previous token biases each depth's logits.

The layers still run once. Only that small head runs again for each depth's frontier.
"""

from dataclasses import replace
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from longstride.drafters.base import Drafter
from longstride.drafters.checkpoint import DraftCheckpoint, aliased
from longstride.drafters.dflash import DFlash, DFlashModel
from longstride.drafters.runner import DraftLimits
from longstride.drafters.training import rows_from, token_codes
from longstride.layers.linear import Linear
from longstride.layers.rotary import RopeTables
from longstride.models.config import ModelConfig
from longstride.models.decoder import Decoder
from longstride.weights.quantization.base import LinearMethod
from longstride.weights.settings import StrictSettings
from longstride_kernels.speculation.expand_frontier import Frontier
from longstride_kernels.tables import Lattice

DEFAULT_MARKOV_RANK = 256  # in speculators' layout, and of a head that `longstride train` makes


class DSparkSettings(StrictSettings):
    dspark_bonus_anchor: bool = False
    markov_rank: Annotated[int, Field(ge=0, le=2**20)] | None = aliased(
        "dspark_markov_rank", "markov_rank", default=None
    )


class MarkovHead(nn.Module):
    def __init__(
        self, vocab: int, draft_vocab: int, rank: int, method: LinearMethod | None
    ) -> None:
        super().__init__()
        self.markov_w1 = Linear(rank, vocab)
        self.markov_w2 = Linear(rank, draft_vocab, method=method)

    def forward(self, previous: Tensor) -> Tensor:
        """Return what the tokens `previous` [...] add to the next logits: [..., draft_vocab]."""
        return self.markov_w2(F.embedding(previous, self.markov_w1.weight))


class DSpark(DFlash):
    method = "dspark"
    markov_head: MarkovHead | None  # Without one it drafts as DFlash does.

    @classmethod
    def detect(cls, checkpoint: DraftCheckpoint) -> bool:
        named = "dspark" in checkpoint.architecture or "dspark_config" in checkpoint.raw
        return named or bool(checkpoint.validate(DSparkSettings).markov_rank)

    def build(self, model_config: ModelConfig) -> DFlashModel:
        settings, vocab = self.checkpoint.validate(DSparkSettings), model_config.vocab_size
        options = self.read_options(model_config, root_predicts=not settings.dspark_bonus_anchor)
        rank = settings.markov_rank
        if rank is None:
            rank = DEFAULT_MARKOV_RANK if self.checkpoint.layout == "speculators" else 0
        with torch.device("meta"):
            model = DFlashModel(model_config, options, self.linear_method)
            draft_vocab = options.draft_vocab_size or vocab
            self.markov_head = (
                MarkovHead(vocab, draft_vocab, rank, self.linear_method) if rank else None
            )
        model.add_module("markov_head", self.markov_head)
        return model

    # Serving

    def limits(self, on_gpu: bool) -> DraftLimits:
        limits = super().limits(on_gpu)
        frontier = self.frontier_size(on_gpu) if self.markov_head else 1
        return replace(limits, frontier=frontier, logit_rows=limits.depth + frontier)

    def shallower_depths(self, on_gpu: bool) -> list[int]:
        # With a Markov head, each depth costs a step.
        return (Drafter if self.markov_head else DFlash).shallower_depths(self, on_gpu)

    def propose(self, lattice: Lattice, depth: int) -> None:
        if (markov_head := self.markov_head) is None:
            return super().propose(lattice, depth)
        roots, positions, states = self.run_blocks(len(lattice.tokens), depth)
        logits = self.model.compute_logits(states)

        def step(level: int, frontier: Frontier) -> tuple[Tensor, None]:
            return logits[:, level, None] + markov_head(frontier.tokens), None

        root_logits = logits[:, 0, None] + markov_head(roots[:, None])
        self.runner.explore(lattice, positions, root_logits, None, step, depth)

    # Training

    @classmethod
    def new_config(cls, target: ModelConfig, token_counts: Tensor) -> dict[str, Any]:
        config = super().new_config(target, token_counts)
        is_mha = config["num_attention_heads"] == config["num_key_value_heads"]
        config["architectures"] = ["DSparkDraftModel"]
        config["dflash_config"] |= {
            "projector_type": "dspark",
            "markov_rank": min(DEFAULT_MARKOV_RANK, target.hidden_size),
            "attention_mode": "mha" if is_mha else "gqa",
        }
        return config

    @torch.no_grad()
    def init_weights(self, target: Decoder, token_counts: Tensor) -> None:
        super().init_weights(target, token_counts)
        if self.markov_head:
            self.markov_head.markov_w2.weight.zero_()
            table = self.markov_head.markov_w1.weight
            table.copy_(token_codes(target, table.shape[1]))

    def unroll(
        self, rope: RopeTables, tokens: Tensor, aux_hidden: Tensor, roots: Tensor, depth: int
    ) -> Tensor:
        logits = super().unroll(rope, tokens, aux_hidden, roots, depth)
        previous = rows_from(tokens, roots, depth)
        return logits + self.markov_head(previous) if self.markov_head else logits

    def is_lookup_table(self, parameter: str) -> bool:
        return parameter.startswith("markov_head.")
