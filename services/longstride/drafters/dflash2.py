"""DFlash2: DFlash with a convolution around each sublayer, and a selector over its candidates.

The layers still run once, and each depth keeps its likeliest tokens as candidates. The selector
scores them again for each candidate of the depth before, so the lattice has a state for each.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from longstride.drafters.checkpoint import DraftCheckpoint
from longstride.drafters.dflash import DFlash, DFlashModel, DFlashOptions, DFlashSettings
from longstride.drafters.runner import DraftLimits
from longstride.drafters.training import rows_from, token_codes
from longstride.errors import SetupError
from longstride.layers.args import LayerArgs
from longstride.layers.forward_batch import ForwardBatch
from longstride.layers.linear import Linear
from longstride.layers.norm import RMSNorm
from longstride.layers.rotary import RopeTables
from longstride.models.base import DecoderLayer
from longstride.models.config import LayerSpec, ModelConfig
from longstride.models.decoder import Decoder
from longstride.weights.quantization.base import LinearMethod
from longstride.weights.settings import StrictSettings
from longstride_kernels.elementwise.block_conv import (
    ConvCoefficients,
    convolve_add_rms_norm,
    convolve_input,
)
from longstride_kernels.speculation.select_candidates import Codebooks, rescore, select_candidates
from longstride_kernels.tables import BRANCHES, MAX_RUN, Lattice

# Of the usual learning rate. A dynamic coefficient multiplies a whole sublayer's input or output.
KERNEL_PROJECTION_RATE = 0.25


class DFlash2Settings(StrictSettings):
    """The defaults are those of the published heads, and of the speculators layout."""

    conv_kernel_size: Annotated[int, Field(ge=1, le=MAX_RUN)] = 2
    conv_group_size: Annotated[int, Field(ge=1)] = 16
    selector_rank: Annotated[int, Field(ge=1, le=4096)] = 256
    selector_top_k: Annotated[int, Field(ge=1, le=BRANCHES)] = BRANCHES
    selector_softcap_mode: str = ""


@dataclass(frozen=True)
class DFlash2Options(DFlashOptions):
    conv_kernel_size: int  # taps
    conv_group_size: int  # channels that share a dynamic coefficient
    selector_rank: int
    selector_top_k: int  # candidates at each depth


class BlockConv(nn.Module):
    """The convolutions of one sublayer's input and output. They stay in 16 bits."""

    def __init__(self, hidden: int, options: DFlash2Options) -> None:
        super().__init__()
        taps, groups = options.conv_kernel_size, hidden // options.conv_group_size
        self.block_size = options.block_size
        self.base_kernel = nn.Parameter(torch.empty(2, taps, hidden))
        self.kernel_projection = Linear(hidden, 2 * taps * groups)

    def forward(self, normed: Tensor) -> ConvCoefficients:
        """Compute both convolutions' coefficients from the sublayer's input [T, hidden]."""
        dynamic = self.kernel_projection.forward_split_k(normed)
        return ConvCoefficients(self.base_kernel, dynamic, self.block_size)


class DFlash2Layer(DecoderLayer):
    def __init__(self, spec: LayerSpec, args: LayerArgs, options: DFlash2Options) -> None:
        super().__init__(spec, args)
        self.attention_conv = BlockConv(args.hidden_size, options)
        self.mlp_conv = BlockConv(args.hidden_size, options)

    def forward_between_norms(
        self, normed: Tensor, residual: Tensor, batch: ForwardBatch, next_norm: RMSNorm
    ) -> tuple[Tensor, Tensor]:
        """Run from just after the input norm through `next_norm`, which the last kernel fuses.

        Return its result and the residual. All are [T, hidden].
        """
        steps: list[tuple[BlockConv, Any, RMSNorm]] = [
            (self.attention_conv, self.attention, self.post_attention_layernorm),
            (self.mlp_conv, self.mlp, next_norm),
        ]
        for conv, sublayer, norm in steps:
            coefficients = conv(normed)
            x = sublayer(convolve_input(normed, coefficients, sublayer.takes_fp8_input), batch)
            normed, residual = convolve_add_rms_norm(
                x, coefficients, residual, norm.weight, norm.eps
            )
        return normed, residual


class CandidateSelector(nn.Module):
    def __init__(self, vocab: int, hidden: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.empty(vocab, rank))
        self.successor_codebook = nn.Parameter(torch.empty(vocab, rank))
        self.hidden_projection = Linear(hidden, rank)

    @property
    def codebooks(self) -> Codebooks:
        return Codebooks(self.predecessor_codebook, self.successor_codebook)


class DFlash2Model(DFlashModel):
    options: DFlash2Options

    def __init__(
        self, config: ModelConfig, options: DFlash2Options, method: LinearMethod | None
    ) -> None:
        super().__init__(config, options, method)
        self.candidate_selector = CandidateSelector(
            config.vocab_size, config.hidden_size, options.selector_rank
        )

    @classmethod
    def rename_tensor(cls, name: str) -> str:
        return name.replace("_codebook.weight", "_codebook")

    def build_layer(self, spec: LayerSpec, args: LayerArgs) -> DFlash2Layer:
        return DFlash2Layer(spec, args, self.options)

    def run_layers(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        layers = cast(list[DFlash2Layer], list(self.layers))
        first_norm, *norms = *(layer.input_layernorm for layer in layers), self.norm
        normed, residual = first_norm(x), x
        for layer, next_norm in zip(layers, norms, strict=True):
            normed, residual = layer.forward_between_norms(normed, residual, batch, next_norm)
        return normed


class DFlash2(DFlash):
    method = "dflash2"
    other_names = ("dflash",)  # SGLang and vLLM have one name for both.
    model: DFlash2Model

    @classmethod
    def detect(cls, checkpoint: DraftCheckpoint) -> bool:
        named = "dflash2" in checkpoint.architecture or bool(checkpoint.merged.get("selector_rank"))
        return named or checkpoint.mentions("candidate_selector.")

    def read_settings(self) -> DFlashSettings:
        """In the speculators layout, sliding layers see the whole block by default."""
        settings = super().read_settings()
        if "sliding_window_non_causal" not in settings.model_fields_set:
            settings.sliding_window_non_causal = self.checkpoint.layout == "speculators"
        return settings

    def build(self, model_config: ModelConfig) -> DFlash2Model:
        settings, name = self.checkpoint.validate(DFlash2Settings), self.checkpoint.name
        block = self.read_options(model_config, root_predicts=False)
        if model_config.hidden_size % settings.conv_group_size:
            raise SetupError(
                f"{name} has conv_group_size {settings.conv_group_size}, which does not divide "
                f"its hidden size of {model_config.hidden_size}"
            )
        if block.logit_cap and settings.selector_softcap_mode == "after_correction":
            raise SetupError(
                f"{name} has selector_softcap_mode 'after_correction', but capping the selector's "
                "scores is not supported"
            )
        options = DFlash2Options(
            **vars(block),
            conv_kernel_size=settings.conv_kernel_size,
            conv_group_size=settings.conv_group_size,
            selector_rank=settings.selector_rank,
            selector_top_k=settings.selector_top_k,
        )
        with torch.device("meta"):
            return DFlash2Model(model_config, options, self.linear_method)

    # Serving

    def limits(self, on_gpu: bool) -> DraftLimits:
        return replace(super().limits(on_gpu), frontier=self.model.options.selector_top_k)

    def propose(self, lattice: Lattice, depth: int) -> None:
        """The candidates' scores hold the request's sampling noise, and so do the selector's."""
        selector, top_k = self.model.candidate_selector, self.model.options.selector_top_k
        roots, positions, states = self.run_blocks(len(lattice.tokens), depth)
        projected = selector.hidden_projection.forward_split_k(states)
        top = self.top_tokens_by_depth(positions, states)
        select_candidates(lattice, roots, *top, projected, selector.codebooks, top_k)

    # Training

    @classmethod
    def new_config(cls, target: ModelConfig, token_counts: Tensor) -> dict[str, Any]:
        config, published = super().new_config(target, token_counts), DFlash2Settings()
        config["architectures"] = ["DFlash2DraftModel"]
        config["dflash_config"] |= {
            "conv_kernel_size": published.conv_kernel_size,
            "conv_group_size": math.gcd(published.conv_group_size, target.hidden_size),
            "selector_rank": min(published.selector_rank, target.hidden_size),
            "selector_top_k": published.selector_top_k,
        }
        return config

    @torch.no_grad()
    def init_weights(self, target: Decoder, token_counts: Tensor) -> None:
        """Start as DFlash: the convolutions are the identity, and the selector adds nothing."""
        super().init_weights(target, token_counts)
        for conv in self.model.modules():
            if isinstance(conv, BlockConv):
                conv.base_kernel.zero_()[:, 0] = 1
                conv.kernel_projection.weight.zero_()
        selector = self.model.candidate_selector
        selector.hidden_projection.weight.zero_()
        codes = token_codes(target, self.model.options.selector_rank)
        for codebook in selector.codebooks:
            codebook.copy_(codes)

    def unroll(
        self, rope: RopeTables, tokens: Tensor, aux_hidden: Tensor, roots: Tensor, depth: int
    ) -> Tensor:
        """Return log-probabilities, in which the candidates have the lattice's scores."""
        states = self.unroll_states(rope, tokens, aux_hidden, roots, depth)
        logprobs, candidates = self._candidates(states)
        scores = self._rescore(tokens, roots, states, candidates, logprobs.gather(-1, candidates))
        return logprobs.scatter(-1, candidates, scores.to(logprobs.dtype))

    def score_labels(
        self, rope: RopeTables, tokens: Tensor, aux_hidden: Tensor, roots: Tensor, labels: Tensor
    ) -> Tensor:
        """Average the scores with and without the selector.

        The first are the lattice's. The second keep the candidates fit for any parent.
        """
        states = self.unroll_states(rope, tokens, aux_hidden, roots, labels.shape[2])
        logprobs, candidates = self._candidates(states)
        # One gather, since the gradient of each is as large as the logits.
        gathered = logprobs.gather(-1, torch.cat([labels, candidates], -1)).float()
        label_scores, scores = gathered.tensor_split([labels.shape[-1]], -1)
        gains = self._rescore(tokens, roots, states, candidates, scores) - scores
        is_label = labels[..., :, None] == candidates[..., None, :]
        return label_scores + (gains[..., None, :] * is_label).sum(-1) / 2

    def _candidates(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return log-probabilities [..., V] without the selector, and their best [..., top_k]."""
        logprobs = self.model.compute_logits(states).log_softmax(-1)
        return logprobs, _top_indices(logprobs.detach(), self.model.options.selector_top_k)

    def _rescore(
        self, tokens: Tensor, roots: Tensor, states: Tensor, candidates: Tensor, scores: Tensor
    ) -> Tensor:
        """Score `candidates` [sequences, roots, depth, top_k] after the true token before each."""
        selector, parents = self.model.candidate_selector, rows_from(tokens, roots, states.shape[2])
        projected = selector.hidden_projection(states)
        return rescore(parents, candidates, scores, projected, selector.codebooks)

    def is_lookup_table(self, parameter: str) -> bool:
        return parameter.endswith("_codebook")

    def learning_rate_factor(self, parameter: str) -> float:
        return KERNEL_PROJECTION_RATE if ".kernel_projection." in parameter else 1


def _top_indices(scores: Tensor, k: int) -> Tensor:
    """Return the indices of the `k` highest of `scores` [..., V], reading most of them only once.

    They lie in the k groups of columns with the highest maxima.
    """
    size = math.gcd(scores.shape[-1], 64)
    maxima = scores.unflatten(-1, (-1, size)).amax(-1)
    groups = maxima.topk(min(k, maxima.shape[-1]), sorted=False).indices
    columns = (groups[..., None] * size + torch.arange(size, device=scores.device)).flatten(-2)
    return columns.gather(-1, scores.gather(-1, columns).topk(k, sorted=False).indices)
