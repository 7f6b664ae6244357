"""Builds the drafter that a checkpoint describes, and checks that it fits the target."""

from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from longstride.config import Config
from longstride.drafters.dflash import DFlash, DFlashOptions
from longstride.drafters.eagle import Eagle, Eagle3, Eagle3Options
from longstride.drafters.head import DraftHead, offsets_to_tokens
from longstride.drafters.source import Source, read_source
from longstride.errors import SetupError
from longstride.hub import locate
from longstride.layers.linear import Linear
from longstride.models.config import ModelConfig, read_model_config
from longstride.models.decoder import Decoder
from longstride.models.vocabularies import (
    check_tokenizers,
    check_tokens,
    read_token_map,
    read_vocabulary,
)
from longstride.settings_file import read_config
from longstride.weights.checkpoint import checkpoint_views, match_tensors, with_stored_head
from longstride.weights.fp8 import write
from longstride.weights.quantization import Quantization
from longstride_kernels.pdl import pdl_options
from longstride_kernels.tables import MAX_RUN

T = TypeVar("T")

# The least hidden size that is rounded by default. FP8 adds a kernel to each product, which a
# narrower drafter's matrices are too small to pay for.
FP8_DRAFT_WIDTH = 2048
_CPU = torch.device("cpu")

# A head's tensors that serve only training, or that copy what it borrows from the target.
_SPARE = ("t2d", "confidence_head.", "verifier_", "d2t", "embed_tokens.", "lm_head.weight")


@dataclass(frozen=True)
class Draft:
    kind: str  # dflash, dspark, eagle, eagle3 or standalone
    layout: str  # original or speculators
    model: DFlash | Eagle | Eagle3 | Decoder  # on the meta device until it is materialised
    tensors: dict[str, Tensor] | None  # None with random weights
    # A drafter that is rounded to FP8 reads this copy of its output head. The original stays,
    # since it may be the target's or an embedding. Also on the meta device at first.
    fp8_head: Linear | None
    skipped: dict[str, Tensor]  # the checkpoint's tensors that the model does not hold

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.model.aux_layers if isinstance(self.model, DraftHead) else ()

    def round_head(self) -> None:
        """Brings `fp8_head` up to date, in place."""
        if copy := self.fp8_head:
            head = self.model.head if isinstance(self.model, Decoder) else self.model.head_weight
            write(copy.matrix, head[: len(copy.weight)])


def target_config(config: Config) -> ModelConfig:
    """The shape of MODEL, which must not be a draft head."""
    name = f"model {config.model!r}"
    folder = locate(config.model, config.revision)
    # Only its tensors tell an EAGLE head from a Llama of one layer.
    weights = read_config(folder).get("num_hidden_layers") == 1 and not config.random_weights
    kind = read_source(config.model, config.revision, name, weights).kind
    if kind != "standalone":
        raise SetupError(
            f"{name} is a draft head ({kind}); pass it as --draft, and its target as MODEL"
        )
    shape = _decoder_shape(config.model, config.revision, name)
    return _quantised(shape, config.quantization == "fp8")


def _decoder_shape(model: str, revision: str | None, name: str) -> ModelConfig:
    folder, adapter = locate(model, revision), "adapter_model.*"
    # transformers would apply an adapter. A config that a merge has left behind is harmless.
    if (folder / "adapter_config.json").exists():
        for file in locate(model, revision, [adapter]).glob(adapter):
            raise SetupError(
                f"{name} has {file.name}, but LoRA is not supported; "
                "merge the adapter into the weights, and serve a folder without that file"
            )
    return read_model_config(read_config(folder), name)


def _quantised(shape: ModelConfig, fp8: bool) -> ModelConfig:
    """A checkpoint that is FP8 already is served as it is."""
    if fp8 and not shape.quantization:
        return replace(shape, quantization=Quantization(on_load=True))
    return shape


def _rounds_draft(config: Config, shape: ModelConfig, device: torch.device) -> bool:
    if config.draft_quantization == "auto":
        return shape.hidden >= FP8_DRAFT_WIDTH and pdl_options(device)["USE_PDL"]
    return config.draft_quantization == "fp8"


def open_draft(config: Config, target: ModelConfig, device: torch.device = _CPU) -> Draft | None:
    """The drafter as it would be served on `device`."""
    if config.draft is None or not config.speculates:
        return None
    name = f"drafter {config.draft!r}"
    source = read_source(config.draft, config.draft_revision, name, not config.random_weights)
    _check_flags(config, source)
    standalone = source.kind == "standalone"
    shape = (
        with_stored_head(_decoder_shape(config.draft, config.draft_revision, name), source.tensors)
        if standalone
        else _head_shape(source)
    )
    fp8 = _rounds_draft(config, shape, device)
    shape = _quantised(shape, fp8)
    model: DFlash | Eagle | Eagle3 | Decoder
    if standalone:
        folders = source.folder, locate(config.model, config.revision)
        check_tokenizers(folders, (shape.vocab, target.vocab), name)
        with torch.device("meta"):
            model = Decoder(shape)
        columns = min(shape.vocab, target.vocab)  # The two may differ by padding.
    else:
        model = _head(config, source, shape, target, 0 if fp8 else None)
        columns = model.columns
    with torch.device("meta"):
        fp8_head = Linear(shape.hidden, columns, fp8_group=0) if fp8 else None
    layout = "speculators" if source.speculators else "original"
    tensors = _own_tensors(model, source)
    skipped = {k: v for k, v in (source.tensors or {}).items() if k not in (tensors or ())}
    return Draft(source.kind, layout, model, tensors, fp8_head, skipped)


def default_dflash_taps(target_layers: int, layers: int) -> list[int]:
    if layers == 1:
        return [1 + target_layers // 2]
    return [1 + round(1 + i * (target_layers - 4) / (layers - 1)) for i in range(layers)]


def default_eagle3_taps(target_layers: int) -> list[int]:
    return [2, target_layers // 2, target_layers - 3]


def _check_flags(config: Config, source: Source) -> None:
    found, named = f"{source.name} is {source.kind.upper()}", config.speculative_algorithm
    if named not in ("auto", source.kind):
        raise SetupError(f"--speculative-algorithm is {named.upper()}, but {found}")
    if config.speculative_dflash_block_size and source.kind not in ("dflash", "dspark"):
        raise SetupError(f"--speculative-dflash-block-size is for DFLASH and DSPARK, but {found}")


def _head(
    config: Config, source: Source, shape: ModelConfig, target: ModelConfig, fp8_group: int | None
) -> DFlash | Eagle | Eagle3:
    """`fp8_group` is for the matrices outside the layers."""
    model: DFlash | Eagle | Eagle3
    with torch.device("meta"):
        if source.kind == "eagle":
            bias = source.has("fc.bias", source.settings.bias)
            model = Eagle(shape, target.layers, bias, fp8_group)
        elif source.kind == "eagle3":
            model = Eagle3(shape, _eagle3_options(source, shape, target), fp8_group)
        else:
            model = DFlash(shape, _dflash_options(config, source, shape, target), fp8_group)
    _check_fit(model, source, target)
    if isinstance(model, Eagle) and config.speculative_token_map:
        model.hot_tokens = read_token_map(config.speculative_token_map, target.vocab)
    return model


def _head_shape(source: Source) -> ModelConfig:
    """A head's config often starts as a copy of its target's, so the tensors overrule it."""
    settings, block = source.settings, source.kind in ("dflash", "dspark")
    layer = {"model_type": "qwen3" if block else "llama"} | source.layer
    if block:  # `DFlashOptions` has these.
        layer |= {"is_causal": None, "final_logit_softcapping": None}
    if source.midlayer:
        layer |= {"num_hidden_layers": 1, "layer_types": settings.layer_types[:1] or None}
    window = settings.window or 0
    if settings.use_swa or "sliding_attention" in settings.layer_types:
        if window < 1:
            raise SetupError(
                f"{source.name} has sliding layers, but no positive sliding_window or "
                "swa_window_size in config.json"
            )
        layer |= {"use_sliding_window": True, "sliding_window": window}
    shape = read_model_config(layer, source.name)
    if settings.forces_window:
        shape = replace(shape, windows=(window,) * shape.layers)
    fp8 = shape.quantization if source.has("weight_scale", if_random=True) else None
    return replace(
        shape,
        mixture=shape.mixture if source.has(".experts.", if_random=True) else None,
        quantization=fp8 and replace(fp8, on_load=True),
        qk_norm=block or source.has("q_norm", shape.qk_norm) or source.has("k_norm"),
        qkv_bias=source.has("q_proj.bias", shape.qkv_bias or settings.qkv_bias),
    )


def _reduced_vocabulary(source: Source, shape: ModelConfig) -> int:
    """The rows of a head that covers part of the vocabulary, or 0."""
    head = (source.tensors or {}).get("lm_head.weight")
    stored = len(head) if head is not None and head.dim() else shape.vocab
    rows = source.settings.draft_vocab_size or stored
    if rows > shape.vocab:
        raise SetupError(f"{source.name} drafts {rows} tokens of a vocabulary of {shape.vocab}")
    return rows if rows < shape.vocab else 0


def _dflash_options(
    config: Config, source: Source, shape: ModelConfig, target: ModelConfig
) -> DFlashOptions:
    settings, dspark = source.settings, source.kind == "dspark"
    root_predicts = _or(settings.sample_from_anchor, dspark and not settings.dspark_bonus_anchor)
    trained = _or(settings.block_size, 8 if source.speculators else 16)
    block = config.speculative_dflash_block_size or trained
    if not 2 - root_predicts <= block <= MAX_RUN:
        raise SetupError(
            f"{source.name} has block_size {block}, but blocks of 2 to {MAX_RUN} can be run; "
            "choose one with --speculative-dflash-block-size"
        )
    mask_token = settings.mask_token_id
    if mask_token is None:
        vocabulary = read_vocabulary(locate(config.model, config.revision))
        mask_token = vocabulary.get(settings.mask_token, -1)
    if not 0 <= mask_token < target.vocab:
        raise SetupError(f"{source.name} has no mask_token_id inside the target's vocabulary")
    sliding_is_causal = not settings.sliding_window_non_causal and not settings.forces_window
    causal = (bool(window) and sliding_is_causal for window in shape.windows)
    return DFlashOptions(
        aux_layers=source.aux_layers or tuple(default_dflash_taps(target.layers, shape.layers)),
        target_hidden=target.hidden,
        block=block,
        mask_token=mask_token,
        causal=tuple(_or(settings.is_causal, by_type) for by_type in causal),
        root_predicts=root_predicts,
        draft_vocab=_reduced_vocabulary(source, shape) or shape.vocab * settings.has_own_lm_head,
        embedding_scale=settings.input_embedding_scale,
        logit_scale=settings.output_multiplier,
        logit_cap=max(settings.final_logit_softcapping, 0),
        markov_rank=_or(settings.markov_rank, 256 if source.speculators else 0) if dspark else 0,
        shared_window=source.speculators,
    )


def _eagle3_options(source: Source, shape: ModelConfig, target: ModelConfig) -> Eagle3Options:
    settings = source.settings
    aux_layers = source.aux_layers or tuple(default_eagle3_taps(target.layers))
    return Eagle3Options(
        aux_layers=aux_layers if settings.use_aux_hidden_state else (target.layers,),
        target_hidden=target.hidden,
        own_embedding=source.has("embed_tokens."),
        draft_vocab=_reduced_vocabulary(source, shape) or shape.vocab * source.has("lm_head."),
        has_fc=settings.use_aux_hidden_state,
        norm_before_fc=settings.norm_before_fc,
        fc_norm=settings.fc_norm,
        norm_before_residual=settings.norm_before_residual,
        norm_output=settings.norm_output,
    )


def _check_fit(model: DraftHead, source: Source, target: ModelConfig) -> None:
    shape, settings = model.config, source.settings
    # Only a head that borrows nothing and projects the target's states can have its own width.
    own_width = model.embed_tokens and model.lm_head and settings.use_aux_hidden_state
    for what, its, ours in (
        ("hidden size", _or(settings.target_hidden_size, shape.hidden), target.hidden),
        ("hidden size", target.hidden if own_width else shape.hidden, target.hidden),
        ("vocabulary", shape.vocab, target.vocab),
        ("layer count", _or(settings.num_target_layers, target.layers), target.layers),
    ):
        if its != ours:
            raise SetupError(
                f"{source.name} is made for a target with {what} {its}, but this one has {ours}"
            )
    if not all(0 <= tap <= target.layers for tap in model.aux_layers):
        raise SetupError(
            f"{source.name} reads layers {list(model.aux_layers)}, but the target has {target.layers}"
        )


def _own_tensors(model: DraftHead | Decoder, source: Source) -> dict[str, Tensor] | None:
    """The checkpoint's tensors that fill the model, checked."""
    tensors = source.tensors
    if tensors is None:
        return None
    if isinstance(model, DraftHead):
        wanted = dict(checkpoint_views(model))
        # Offsets that move any token cannot be spare.
        kept = {"d2t"} if "d2t" in tensors and tensors["d2t"].any() else set()
        tensors = {
            key: tensor
            for key, tensor in tensors.items()
            if key.partition("_scale")[0] in wanted or key in kept or not key.startswith(_SPARE)
        }
    match_tensors(model, tensors, source.name)
    if "d2t" in tensors:
        check_tokens(offsets_to_tokens(tensors["d2t"]), model.config.vocab, f"{source.name}: d2t")
    return tensors


def _or(value: T | None, default: T) -> T:
    return default if value is None else value
