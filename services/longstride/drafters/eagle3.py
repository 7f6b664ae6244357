"""EAGLE-3: EAGLE that fuses the states of several target layers, often with a pruned head."""

from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from longstride.drafters.autoregressive import AutoregressiveDrafter
from longstride.drafters.checkpoint import DraftCheckpoint, aliased
from longstride.drafters.eagle import run_layers_normed
from longstride.drafters.head import DraftHead, as_gqa
from longstride.drafters.training import (
    TrainableHeadDrafter,
    layer_settings,
    output_layer_ids,
    root_masks,
    rows_from,
)
from longstride.layers.args import LayerArgs
from longstride.layers.forward_batch import DenseBatch, ForwardBatch
from longstride.layers.linear import Linear
from longstride.layers.norm import RMSNorm
from longstride.layers.rotary import RopeTables
from longstride.models.base import DecoderLayer
from longstride.models.config import LayerSpec, ModelConfig
from longstride.weights.quantization.base import LinearMethod
from longstride.weights.settings import StrictSettings

NEW_DRAFT_VOCAB_SIZE = 32000  # of a head that `longstride train` makes


class Eagle3Settings(StrictSettings):
    norm_before_fc: bool = False
    fc_norm: bool = aliased("fc_norm", "use_aux_norm", default=False)
    norm_before_residual: bool = False
    norm_output: bool = False


@dataclass(frozen=True)
class Eagle3Options:
    aux_layers: tuple[int, ...]
    target_hidden_size: int
    has_embedding: bool
    draft_vocab_size: int  # 0 uses the target's head
    has_fc: bool
    norm_before_fc: bool  # one norm over all of the target's states
    fc_norm: bool  # one norm for each of them
    norm_before_residual: bool
    norm_output: bool  # A child reads its parent's state after the final norm.


class _FirstLayer(DecoderLayer):
    """Its attention reads the token's embedding and the hidden state side by side."""

    def __init__(self, spec: LayerSpec, args: LayerArgs) -> None:
        attention = replace(as_gqa(spec), in_features=2 * args.hidden_size)
        super().__init__(replace(spec, attention=attention), args)
        self.hidden_norm = args.norm()


class Eagle3Model(DraftHead):
    options: Eagle3Options

    def __init__(
        self, config: ModelConfig, options: Eagle3Options, method: LinearMethod | None
    ) -> None:
        super().__init__(
            config, options.aux_layers, options.has_embedding, options.draft_vocab_size
        )
        self.options, eps = options, config.rms_norm_eps
        count, width = len(options.aux_layers), options.target_hidden_size
        self.input_norm = RMSNorm(count * width, eps) if options.norm_before_fc else None
        self.fc_norm = nn.ModuleList(RMSNorm(width, eps) for _ in range(count * options.fc_norm))
        self.fc = (
            Linear(count * width, config.hidden_size, False, method) if options.has_fc else None
        )
        self.layers = nn.ModuleList(
            (DecoderLayer if i else _FirstLayer)(spec, self.layer_args(i))
            for i, spec in enumerate(config.layers)
        )
        self.norm = RMSNorm(config.hidden_size, eps)

    def fuse(self, aux_hidden: Tensor) -> Tensor:
        """Turn the target's states [T, len(aux_layers) * its hidden] into [T, hidden]."""
        if self.input_norm:
            aux_hidden = self.input_norm(aux_hidden)
        if self.fc_norm:
            pairs = zip(self.fc_norm, aux_hidden.chunk(len(self.fc_norm), dim=-1), strict=True)
            aux_hidden = torch.cat([norm(states) for norm, states in pairs], dim=-1)
        return self.fc(aux_hidden) if self.fc else aux_hidden

    def forward(self, tokens: Tensor, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        first = cast(_FirstLayer, self.layers[0])
        normed = first.hidden_norm(hidden)
        both = torch.cat([first.input_layernorm(self.embed(tokens)), normed], dim=-1)
        residual = normed if self.options.norm_before_residual else hidden
        return run_layers_normed(self.layers, both, residual, batch)


class Eagle3(TrainableHeadDrafter, AutoregressiveDrafter):
    method = "eagle3"
    has_speculators_layout = True
    token_shift = 1
    train_depth = 4
    eval_depth = 8
    model: Eagle3Model

    @classmethod
    def detect(cls, checkpoint: DraftCheckpoint) -> bool:
        named = "eagle3" in checkpoint.architecture or bool(checkpoint.settings.draft_vocab_size)
        return named or checkpoint.has("layers.0.hidden_norm.weight")

    def build(self, model_config: ModelConfig) -> Eagle3Model:
        checkpoint, target = self.checkpoint, self.target
        settings, fuses = (
            checkpoint.validate(Eagle3Settings),
            checkpoint.settings.use_aux_hidden_state,
        )
        aux_layers = checkpoint.aux_layers(eagle_keys_first=True) or default_aux_layers(target)
        whole_head = model_config.vocab_size if checkpoint.mentions("lm_head.") else 0
        options = Eagle3Options(
            aux_layers=aux_layers if fuses else (target.num_layers,),
            target_hidden_size=target.hidden_size,
            has_embedding=checkpoint.mentions("embed_tokens."),
            draft_vocab_size=self.pruned_vocab_size(model_config) or whole_head,
            has_fc=fuses,
            norm_before_fc=settings.norm_before_fc,
            fc_norm=settings.fc_norm,
            norm_before_residual=settings.norm_before_residual,
            norm_output=settings.norm_output,
        )
        with torch.device("meta"):
            return Eagle3Model(model_config, options, self.linear_method)

    # Serving

    def forward(self, tokens: Tensor, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        return self.model(tokens, hidden, batch)

    def compute_logits(self, states: Tensor) -> Tensor:
        return self.model.apply_lm_head(self.model.norm(states))

    def hidden_from_target(self, aux_hidden: Tensor) -> Tensor:
        return self.model.fuse(aux_hidden)

    def hidden_from_parent(self, states: Tensor) -> Tensor:
        return self.model.norm(states) if self.model.options.norm_output else states

    # Training

    @classmethod
    def new_config(cls, target: ModelConfig, token_counts: Tensor) -> dict[str, Any]:
        layer_ids, vocab = output_layer_ids(default_aux_layers(target), target), target.vocab_size
        return layer_settings(target) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            # One layer as narrow as a small target's cannot hold enough.
            "intermediate_size": max(target.intermediate_size, min(8 * target.hidden_size, 8192)),
            "draft_vocab_size": min(NEW_DRAFT_VOCAB_SIZE, vocab - vocab // 8),
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": layer_ids},
        }

    def unroll(
        self, rope: RopeTables, tokens: Tensor, aux_hidden: Tensor, roots: Tensor, depth: int
    ) -> Tensor:
        length, previous = tokens.shape[1], rows_from(tokens, roots, depth)
        context = DenseBatch(rope, torch.arange(length, device=roots.device), past={})
        states = self.forward(tokens.roll(-1, 1), self.hidden_from_target(aux_hidden), context)
        before, own = root_masks(roots, length)
        by_depth = [states.take_along_dim(roots[:, :, None] - 1, 1)]
        for level in range(1, depth):
            mask = torch.cat([before, *[own] * level], 2)
            batch = DenseBatch(rope, roots + level - 1, context.past, mask)
            hidden = self.hidden_from_parent(by_depth[-1])
            by_depth.append(self.forward(previous[:, :, level], hidden, batch))
        return self.compute_logits(torch.stack(by_depth, 2))

    def export(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """SpecForge's layout calls the layer `midlayer`, and marks the draft tokens in `t2d`."""
        assert self.token_map is not None
        t2d = torch.zeros(self.target.vocab_size, dtype=torch.bool)
        t2d[self.token_map.cpu()] = True
        renamed = {key.replace("layers.0.", "midlayer."): each for key, each in tensors.items()}
        return renamed | {"t2d": t2d}


def default_aux_layers(target: ModelConfig) -> tuple[int, ...]:
    return 2, target.num_layers // 2, target.num_layers - 3
