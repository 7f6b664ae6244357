"""DFlash: one pass over the root and a block of mask tokens predicts every depth.

The target's hidden states are projected into the keys and values of every layer. A depth's logits
do not depend on the tokens before it, so the lattice has one state for each depth.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longstride.drafters.checkpoint import DraftCheckpoint, aliased
from longstride.drafters.head import DraftHead, as_gqa
from longstride.drafters.runner import DraftLimits, DraftRunner, TopTokens
from longstride.drafters.training import (
    TrainableHeadDrafter,
    layer_settings,
    output_layer_ids,
    root_masks,
    rows_from,
)
from longstride.errors import SetupError
from longstride.hub import locate
from longstride.layers.args import LayerArgs
from longstride.layers.attention.gqa import GQA
from longstride.layers.forward_batch import DenseBatch, ForwardBatch, PagedBatch
from longstride.layers.linear import Linear
from longstride.layers.norm import RMSNorm
from longstride.layers.rotary import RopeTables
from longstride.models.base import DecoderLayer
from longstride.models.config import LayerSpec, ModelConfig
from longstride.models.vocabularies import read_vocabulary
from longstride.weights.quantization.base import LinearMethod
from longstride.weights.settings import StrictSettings
from longstride_kernels.tables import MAX_RUN, Batch, Lattice

NEW_BLOCK_SIZE, NEW_LAYERS = 16, 5  # of a head that `longstride train` makes


class DFlashSettings(StrictSettings):
    block_size: int | None = aliased("dspark_block_size", "block_size", default=None)
    mask_token_id: int | None = aliased("dspark_noise_token_id", "mask_token_id", default=None)
    mask_token: str = "<|MASK|>"
    has_own_lm_head: bool = False
    is_causal: bool | None = aliased("is_causal", "causal", default=None)
    sliding_window_non_causal: bool = False
    sample_from_anchor: bool | None = None
    input_embedding_scale: float = 1
    output_multiplier: float = 1
    final_logit_softcapping: float = 0


@dataclass(frozen=True)
class DFlashOptions:
    aux_layers: tuple[int, ...]
    target_hidden_size: int
    block_size: int  # tokens in a pass, the root included
    mask_token: int
    root_predicts: bool  # If so, token j of the block predicts depth j + 1, and otherwise depth j.
    draft_vocab_size: int  # 0 uses the target's head
    embedding_scale: float
    logit_scale: float
    logit_cap: float
    shared_window: bool  # Every token's sliding window ends just before the root.


class DFlashModel(DraftHead):
    options: DFlashOptions

    def __init__(
        self, config: ModelConfig, options: DFlashOptions, method: LinearMethod | None
    ) -> None:
        super().__init__(config, options.aux_layers, draft_vocab_size=options.draft_vocab_size)
        self.options, hidden = options, config.hidden_size
        self.fc = Linear(
            len(options.aux_layers) * options.target_hidden_size, hidden, False, method
        )
        self.hidden_norm = RMSNorm(hidden, config.rms_norm_eps)
        self.layers = nn.ModuleList(
            self.build_layer(spec, self.layer_args(i)) for i, spec in enumerate(config.layers)
        )
        self.norm = RMSNorm(hidden, config.rms_norm_eps)

    def build_layer(self, spec: LayerSpec, args: LayerArgs) -> DecoderLayer:
        return DecoderLayer(spec, args)

    @property
    def depth(self) -> int:
        """The number of positions after the root that one pass predicts."""
        return self.options.block_size - (not self.options.root_predicts)

    def write_kv(self, aux_hidden: Tensor, batch: ForwardBatch) -> None:
        """Turn the target's states [T, len(aux_layers) * hidden] into every layer's K and V."""
        context = self.hidden_norm(self.fc(aux_hidden))
        for layer in self.layers:
            cast(GQA, layer.attention).write_kv(context, batch)

    def block_tokens(self, roots: Tensor) -> Tensor:
        """Follow each of `roots` [...] with mask tokens, and return [..., block_size]."""
        masks = self.options.block_size - 1
        return F.pad(roots[..., None], (0, masks), value=self.options.mask_token)

    def forward(self, tokens: Tensor, batch: ForwardBatch) -> Tensor:
        """Run whole blocks, and return the states that predict: [blocks, depth, hidden]."""
        x = self.embed(tokens)
        if self.options.embedding_scale != 1:
            x = x * self.options.embedding_scale
        states = self.run_layers(x, batch)
        return states.view(-1, self.options.block_size, self.config.hidden_size)[:, -self.depth :]

    def run_layers(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """Run the layers and the final norm over `x` [T, hidden]."""
        residual = None
        for layer in self.layers:
            x, residual, _ = layer(x, residual, batch)
        return self.norm(x, residual)

    def compute_logits(self, states: Tensor) -> Tensor:
        logits = self.apply_lm_head(states)
        if self.options.logit_scale != 1:
            logits = logits * self.options.logit_scale
        cap = self.options.logit_cap
        return cap * torch.tanh(logits / cap) if cap else logits


class DFlash(TrainableHeadDrafter):
    method = "dflash"
    has_speculators_layout = takes_block_size = always_has_qk_norm = True
    default_model_type = "qwen3"
    layer_overrides: ClassVar = {"is_causal": None, "final_logit_softcapping": None}
    model: DFlashModel

    @classmethod
    def detect(cls, checkpoint: DraftCheckpoint) -> bool:
        named = "dflash" in checkpoint.architecture or "dflash_config" in checkpoint.raw
        return named or checkpoint.has("hidden_norm.weight")

    def read_settings(self) -> DFlashSettings:
        return self.checkpoint.validate(DFlashSettings)

    def read_config(self) -> ModelConfig:
        """Sliding layers are causal and full ones are not, unless the config says otherwise."""
        config, settings = super().read_config(), self.read_settings()
        sees_ahead = settings.sliding_window_non_causal or self.checkpoint.settings.forces_window

        def with_causality(spec: LayerSpec) -> LayerSpec:
            causal, attention = settings.is_causal, as_gqa(spec)
            if causal is None:
                causal = bool(attention.window) and not sees_ahead
            return replace(spec, attention=replace(attention, causal=causal))

        return replace(config, layers=tuple(map(with_causality, config.layers)))

    def build(self, model_config: ModelConfig) -> DFlashModel:
        options = self.read_options(model_config, root_predicts=False)
        with torch.device("meta"):
            return DFlashModel(model_config, options, self.linear_method)

    def read_options(self, model_config: ModelConfig, root_predicts: bool) -> DFlashOptions:
        """`root_predicts` is the method's default, which `sample_from_anchor` overrules."""
        checkpoint, target = self.checkpoint, self.target
        settings, speculators = self.read_settings(), checkpoint.layout == "speculators"
        if settings.sample_from_anchor is not None:
            root_predicts = settings.sample_from_anchor
        block_size = self.config.speculative_dflash_block_size or settings.block_size
        if block_size is None:
            block_size = 8 if speculators else 16
        if not 2 - root_predicts <= block_size <= MAX_RUN:
            raise SetupError(
                f"{checkpoint.name} has block_size {block_size}, but blocks of 2 to {MAX_RUN} can "
                "be run; choose one with --speculative-dflash-block-size"
            )
        mask_token = settings.mask_token_id
        if mask_token is None:
            vocabulary = read_vocabulary(locate(self.config.model, self.config.revision))
            mask_token = vocabulary.get(settings.mask_token, -1)
        if not 0 <= mask_token < target.vocab_size:
            raise SetupError(
                f"{checkpoint.name} has no mask_token_id inside the target's vocabulary"
            )
        whole_head = model_config.vocab_size if settings.has_own_lm_head else 0
        default_layers = default_aux_layers(target.num_layers, model_config.num_layers)
        return DFlashOptions(
            aux_layers=checkpoint.aux_layers(eagle_keys_first=False) or default_layers,
            target_hidden_size=target.hidden_size,
            block_size=block_size,
            mask_token=mask_token,
            root_predicts=root_predicts,
            draft_vocab_size=self.pruned_vocab_size(model_config) or whole_head,
            embedding_scale=settings.input_embedding_scale,
            logit_scale=settings.output_multiplier,
            logit_cap=max(settings.final_logit_softcapping, 0),
            shared_window=speculators,
        )

    # Serving

    def limits(self, on_gpu: bool) -> DraftLimits:
        depth = min(self.max_depth(self.model.depth), self.model.depth)
        return DraftLimits(
            depth, frontier=1, scratch=self.model.options.block_size, logit_rows=depth + 1
        )

    def shallower_depths(self, on_gpu: bool) -> list[int]:
        # The pass stays whole, so less depth saves only logits, which matters in big batches.
        return [4] if on_gpu else []

    def start(self, runner: DraftRunner) -> None:
        super().start(runner)
        options = self.model.options
        self._offsets = torch.arange(options.block_size, dtype=torch.int32, device=runner.device)
        distances = self._offsets[:, None] - self._offsets
        # [block_size, block_size]: signed distances, as in `Batch.mask`.
        self._mask = torch.where(distances >= 0, distances + 1, distances - 1).to(torch.int8)
        if options.shared_window:
            self._mask = self._mask.sign()  # No window hides a token of the block.
        # [max depth + 1, max depth]: in a draft of depth d, row d gives each state's successor.
        # Row 3 is 1, 2, -1, and so on.
        following = runner.depths[1:]
        self._successors = following.where(following < runner.depths[:, None], -1)

    def extend(self, layout: Batch, num_tokens: int, aux_hidden: Tensor) -> None:
        """Run no layer: it projects the target's states into each layer's paged K and V."""
        self.model.write_kv(aux_hidden[:num_tokens], PagedBatch(self.runner.pool, layout))

    def propose(self, lattice: Lattice, depth: int) -> None:
        """Run one block for each tree, all in the scratch. State j lists depth j + 1's tokens."""
        _, positions, states = self.run_blocks(len(lattice.tokens), depth)
        top = self.top_tokens_by_depth(positions, states)
        self.runner.write_states(lattice, slice(depth), top, self._successors[depth, :depth, None])

    def top_tokens_by_depth(self, positions: Tensor, states: Tensor) -> TopTokens:
        """Rank the tokens of each depth, given the positions and states from `run_blocks`."""
        runner, (num_trees, depth, _) = self.runner, states.shape
        future_indices = runner.node_future_indices(num_trees, depth)
        positions = positions[:, None] + runner.depths[1 : depth + 1]
        return runner.top_tokens(self.model.compute_logits(states), future_indices, positions)

    def run_blocks(self, num_trees: int, depth: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return each root's token and position, and the states [num_trees, depth, hidden]."""
        model, runner = self.model, self.runner
        future_indices, positions = runner.roots(num_trees)
        roots = runner.requests.tokens[future_indices, positions]
        mask = self._mask.expand(num_trees, -1, -1)
        batch = runner.scratch_batch(positions[:, None] + self._offsets, positions, mask)
        if model.options.shared_window:
            before_root = (positions - 1)[:, None].repeat(1, model.options.block_size)
            batch = replace(batch, window_ends=before_root.flatten())
        states = model(model.block_tokens(roots).flatten(), batch)
        return roots, positions, states[:, :depth].contiguous()

    # Training

    @property
    def train_depth(self) -> int:
        return self.model.depth

    @classmethod
    def new_config(cls, target: ModelConfig, token_counts: Tensor) -> dict[str, Any]:
        num_layers = min(NEW_LAYERS, max(target.num_layers // 2, 1))
        aux_layers = default_aux_layers(target.num_layers, num_layers)
        return layer_settings(target) | {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "num_hidden_layers": num_layers,
            "layer_types": ["full_attention"] * num_layers,
            "num_target_layers": target.num_layers,
            "block_size": NEW_BLOCK_SIZE,
            "dflash_config": {
                # The last of the rarest tokens.
                "mask_token_id": target.vocab_size - 1 - int(token_counts.flip(0).argmin()),
                "target_layer_ids": output_layer_ids(aux_layers, target),
            },
        }

    def unroll(
        self, rope: RopeTables, tokens: Tensor, aux_hidden: Tensor, roots: Tensor, depth: int
    ) -> Tensor:
        return self.model.compute_logits(self.unroll_states(rope, tokens, aux_hidden, roots, depth))

    def unroll_states(
        self, rope: RopeTables, tokens: Tensor, aux_hidden: Tensor, roots: Tensor, depth: int
    ) -> Tensor:
        """Return the states that `unroll` turns into logits: [sequences, roots, depth, hidden]."""
        model, block_size, length = self.model, self.model.options.block_size, tokens.shape[1]
        context = DenseBatch(rope, torch.arange(length, device=roots.device), past={})
        model.write_kv(aux_hidden, context)
        before, own = root_masks(roots, length)
        mask = torch.cat([before, own.repeat_interleave(block_size, 2)], 2)
        positions = (roots[:, :, None] + torch.arange(block_size, device=roots.device)).flatten(1)
        blocks = DenseBatch(rope, positions, context.past, mask.repeat_interleave(block_size, 1))
        states = model(model.block_tokens(rows_from(tokens, roots, 1)[:, :, 0]).flatten(1), blocks)
        return states.unflatten(0, roots.shape)[:, :, :depth].contiguous()


def default_aux_layers(target_layers: int, draft_layers: int) -> tuple[int, ...]:
    """Space one layer of the target for each of the head's evenly, as DFlash's authors do."""
    if draft_layers == 1:
        return (1 + target_layers // 2,)
    span, gaps = target_layers - 4, draft_layers - 1
    return tuple(1 + round(1 + i * span / gaps) for i in range(draft_layers))
