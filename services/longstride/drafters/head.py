"""What draft heads share: small models that read the target's hidden states."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.drafters.base import Drafter, TargetTables
from longstride.drafters.copied_settings import without_copied_settings
from longstride.errors import SetupError
from longstride.hub import CONFIG_FILE_PATTERNS, locate
from longstride.layers.attention.gqa import GQAConfig
from longstride.layers.linear import Linear
from longstride.layers.mlp import MLPConfig
from longstride.layers.moe import MoEConfig
from longstride.models.base import Model
from longstride.models.config import LayerSpec, ModelConfig
from longstride.models.hf_config import UNSUPPORTED
from longstride.models.loader import checkpoint_views
from longstride.models.registry import read_model_config
from longstride.models.vocabularies import check_tokens
from longstride.weights.checkpoint import EMBEDDING, LM_HEAD
from longstride.weights.quantization.base import LinearMethod, QuantizationConfig
from longstride.weights.quantization.fp8 import empty_fp8
from longstride.weights.settings import Unsupported, refuse_unsupported
from longstride_kernels.gemm.linear import linear

log = logging.getLogger(__name__)

# A head's settings that are not followed, besides those that no decoder may have.
_UNSUPPORTED = UNSUPPORTED | {
    "attention_sink_bias": Unsupported("an attention sink"),
    "add_swa_attention_sink_bias": Unsupported("an attention sink"),
    "attention_value_scale": Unsupported("scaling attention's values", 1),
    "use_gemma_norm": Unsupported("Gemma's norm"),
    "use_hc": Unsupported("more than one residual stream"),
}
_MASK_EMBEDDING = "mask_embedding.pt"
# Tensors that serve only training, or that copy what the head takes from the target.
_OPTIONAL = ("t2d", "confidence_head.", "verifier_", "d2t", "embed_tokens.", LM_HEAD)


class DraftHead(Model):
    """A draft model that uses the target's embedding and LM head, unless it has its own.

    Its own LM head may cover only `draft_vocab_size` tokens. Row i is then token i + d2t[i].
    """

    target_tables: TargetTables  # from `share` on
    d2t: Tensor | None
    options: Any = None  # a dataclass of the method's settings, which no weight update may change
    fp8_lm_head: Callable[[Tensor], Tensor] | None = (
        None  # multiplies by a copy of `lm_head_weight`
    )

    def __init__(
        self,
        config: ModelConfig,
        aux_layers: tuple[int, ...],
        has_embedding: bool = False,
        draft_vocab_size: int = 0,
    ) -> None:
        super().__init__(config)
        self.aux_layers, hidden, vocab = aux_layers, config.hidden_size, config.vocab_size
        self.embed_tokens = Linear(hidden, vocab) if has_embedding else None
        self.lm_head = Linear(hidden, draft_vocab_size) if draft_vocab_size else None
        offsets = torch.empty(draft_vocab_size, dtype=torch.int64)
        self.register_buffer("d2t", offsets if 0 < draft_vocab_size < vocab else None)

    def share(self, tables: TargetTables) -> None:
        """Keep the target's tables, and drop any of its own that is a copy of one."""
        self.target_tables = tables
        if self.embed_tokens and is_copy(self.embed_tokens.weight, tables.embedding):
            self.embed_tokens = None
        if self.lm_head and is_copy(self.lm_head.weight, tables.lm_head):
            self.lm_head = None

    def tied_weights(self) -> dict[str, Tensor]:
        embedding = {} if self.embed_tokens else {EMBEDDING: self.target_tables.embedding}
        return embedding | ({} if self.lm_head else {LM_HEAD: self.target_tables.lm_head})

    def embed(self, tokens: Tensor) -> Tensor:
        table = self.embed_tokens.weight if self.embed_tokens else self.target_tables.embedding
        return F.embedding(tokens, table)

    @property
    def lm_head_weight(self) -> Tensor:
        return self.lm_head.weight if self.lm_head else self.target_tables.lm_head

    def apply_lm_head(self, x: Tensor) -> Tensor:
        """Multiply `x` [..., hidden] by the LM head, and return [..., draft vocabulary]."""
        return self.fp8_lm_head(x) if self.fp8_lm_head else linear(x, self.lm_head_weight, None)


class HeadDrafter(Drafter):
    """A drafter whose model is a DraftHead."""

    model: DraftHead
    default_model_type: ClassVar[str] = "llama"  # of the layers, if the config names none
    # Settings that the method follows itself, with the values that the layers are to see.
    layer_overrides: ClassVar[dict[str, Any]] = {}
    always_has_qk_norm: ClassVar[bool] = False
    _token_map: Tensor | None = None

    def read_config(self) -> ModelConfig:
        """A head's config often starts as a copy of its target's, so the tensors overrule it."""
        self._refuse_unsupported()
        checkpoint, settings = self.checkpoint, self.checkpoint.settings
        layer = checkpoint.layer | self.layer_overrides
        if checkpoint.has_midlayer:
            layer |= {"num_hidden_layers": 1, "layer_types": settings.layer_types[:1] or None}
        window = settings.window or 0
        if settings.use_swa or "sliding_attention" in settings.layer_types:
            if window < 1:
                raise SetupError(
                    f"{checkpoint.name} has sliding layers, but no positive sliding_window or "
                    "swa_window_size in config.json"
                )
            layer |= {"use_sliding_window": True, "sliding_window": window}
        layer = without_copied_settings(layer, self.target, checkpoint.name)
        config = read_model_config({"model_type": self.default_model_type} | layer, checkpoint.name)
        if config.zero_centered_norms:
            raise SetupError(
                f"{checkpoint.name} has layers of {config.model_type}, which only an MTP head may"
            )

        def as_stored(spec: LayerSpec) -> LayerSpec:
            attention, mlp = as_gqa(spec), spec.mlp
            has_q_norm = checkpoint.mentions("q_norm", if_random=attention.qk_norm)
            declares_bias = attention.qkv_bias or settings.qkv_bias
            attention = replace(
                attention,
                window=window if settings.forces_window else attention.window,
                qk_norm=self.always_has_qk_norm or has_q_norm or checkpoint.mentions("k_norm"),
                qkv_bias=checkpoint.mentions("q_proj.bias", if_random=declares_bias),
            )
            if isinstance(mlp, MoEConfig) and not checkpoint.mentions(".experts.", if_random=True):
                mlp = MLPConfig(config.intermediate_size)
            return LayerSpec(attention, mlp)

        layers = tuple(map(as_stored, config.layers))
        return replace(config, layers=layers, quantization=self.stored_quantization(config))

    def stored_quantization(self, config: ModelConfig) -> QuantizationConfig | None:
        """A head may be stored in 16 bits, wholly or in part, under a quantized model's config."""
        has_scales = self.checkpoint.mentions("_scale", if_random=True)
        quantization = config.quantization if has_scales else None
        return quantization and replace(quantization, on_load=True)

    def _refuse_unsupported(self) -> None:
        name, config = self.checkpoint.name, self.config
        followed = self.layer_overrides.keys()
        unsupported = {key: each for key, each in _UNSUPPORTED.items() if key not in followed}
        refuse_unsupported(unsupported, self.checkpoint.merged, name)
        assert config.draft
        folder = locate(
            config.draft, config.draft_revision, [*CONFIG_FILE_PATTERNS, _MASK_EMBEDDING]
        )
        if (folder / _MASK_EMBEDDING).exists():
            raise SetupError(
                f"{name} has {_MASK_EMBEDDING}, but a mask embedding of its own is not supported"
            )

    @property
    def linear_method(self) -> LinearMethod | None:
        """The method for the head's matrices outside its decoder layers."""
        return empty_fp8 if self.quantized else None

    def pruned_vocab_size(self, model_config: ModelConfig) -> int:
        """Return the rows of a head that covers only part of the vocabulary, or else 0."""
        checkpoint, vocab = self.checkpoint, model_config.vocab_size
        head = (checkpoint.tensors or {}).get(LM_HEAD)
        stored = len(head) if head is not None and head.dim() else vocab
        rows = checkpoint.settings.draft_vocab_size or stored
        if rows > vocab:
            raise SetupError(f"{checkpoint.name} drafts {rows} tokens of a vocabulary of {vocab}")
        return rows if rows < vocab else 0

    def check_fit(self) -> None:
        name, settings = self.checkpoint.name, self.checkpoint.settings
        model, target = self.model, self.target
        hidden, layers = model.config.hidden_size, settings.num_target_layers
        # Only a head that shares nothing and projects the target's states can have its own width.
        has_own_width = model.embed_tokens and model.lm_head and settings.use_aux_hidden_state
        for what, expected, found in (
            ("hidden size", settings.target_hidden_size or hidden, target.hidden_size),
            ("hidden size", target.hidden_size if has_own_width else hidden, target.hidden_size),
            ("vocabulary", model.config.vocab_size, target.vocab_size),
            ("layer count", target.num_layers if layers is None else layers, target.num_layers),
        ):
            if expected != found:
                raise SetupError(
                    f"{name} is made for a target with {what} {expected}, but this one has {found}"
                )
        if not all(0 <= layer <= target.num_layers for layer in model.aux_layers):
            raise SetupError(
                f"{name} reads layers {list(model.aux_layers)}, "
                f"but the target has {target.num_layers}"
            )

    def select_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        needed = set(dict(checkpoint_views(self.model)))
        if "d2t" in tensors and tensors["d2t"].any():  # Offsets that move a token are never spare.
            needed.add("d2t")
        selected = super().select_tensors(
            {
                key: tensor
                for key, tensor in tensors.items()
                if key.partition("_scale")[0] in needed or not key.startswith(_OPTIONAL)
            }
        )
        if "d2t" in selected:
            tokens = offsets_to_tokens(selected["d2t"])
            check_tokens(tokens, self.target.vocab_size, f"{self.checkpoint.name}: d2t")
        return selected

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.model.aux_layers

    @property
    def vocab_size(self) -> int:
        return len(self.model.lm_head.weight) if self.model.lm_head else self.target.vocab_size

    @property
    def lm_head_weight(self) -> Tensor:
        return self.model.lm_head_weight

    @property
    def token_map(self) -> Tensor | None:
        return self._token_map

    def share(self, tables: TargetTables) -> None:
        stored = self.checkpoint.tensors or {}
        for key, table in (EMBEDDING, tables.embedding), (LM_HEAD, tables.lm_head):
            if (
                key in stored
                and key not in (self.tensors or ())
                and not is_copy(stored[key], table)
            ):
                log.warning(
                    "the drafter's %s differs from the target's, which is used in its place; "
                    "was it trained for another model?",
                    key,
                )
        self.model.share(tables)
        # A method, because a module would count among the checkpoint's tensors.
        self.model.fp8_lm_head = self.fp8_lm_head.forward if self.fp8_lm_head else None
        if self.model.d2t is not None:
            self._token_map = offsets_to_tokens(self.model.d2t).int()

    def refresh(self) -> None:
        if self._token_map is not None and self.model.d2t is not None:
            self._token_map.copy_(offsets_to_tokens(self.model.d2t))
        super().refresh()


def as_gqa(spec: LayerSpec) -> GQAConfig:
    """Return a layer's attention, which in a head must keep one K and V for each draft token."""
    if not isinstance(spec.attention, GQAConfig):
        raise SetupError("a draft head's layers must have full or sliding attention")
    return spec.attention


def rotary_attention(config: ModelConfig) -> GQAConfig:
    """Return the attention of the first layer that has RoPE, which a head's layers resemble."""
    attentions = (layer.attention for layer in config.layers)
    return next(each for each in attentions if isinstance(each, GQAConfig) and each.rope)


def offsets_to_tokens(d2t: Tensor) -> Tensor:
    return torch.arange(len(d2t), device=d2t.device) + d2t


def is_copy(own: Tensor, theirs: Tensor) -> bool:
    """Whether two tables are equal, but for float16's rounding of bfloat16's smallest values."""
    if own.shape != theirs.shape:
        return False
    parts = zip(own.split(4096), theirs.split(4096), strict=True)  # Bounds the temporaries.
    return all(torch.allclose(ours.to(other), other, rtol=0, atol=1e-7) for ours, other in parts)
