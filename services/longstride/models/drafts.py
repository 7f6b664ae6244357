"""Builds the drafter that a checkpoint describes, and checks that it fits the target."""

from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from longstride.config import Config
from longstride.errors import SetupError
from longstride.hub import locate
from longstride.models.checkpoint import checkpoint_views, match_tensors
from longstride.models.decoder import Decoder
from longstride.models.dflash import DFlash, DFlashOptions
from longstride.models.draft_head import DraftHead, offsets_to_tokens
from longstride.models.draft_source import Source, read_source
from longstride.models.eagle import Eagle, Eagle3, Eagle3Options
from longstride.models.linear import Linear
from longstride.models.matrices import write
from longstride.models.quantisation import Quantisation
from longstride.models.shape import Shape, read_config, read_shape
from longstride.models.vocabularies import (
    check_tokenizers,
    check_tokens,
    read_token_map,
    read_vocabulary,
)
from longstride_kernels.overlap import overlapping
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

    @property
    def taps(self) -> tuple[int, ...]:
        return self.model.taps if isinstance(self.model, DraftHead) else ()

    def round_head(self) -> None:
        """Brings `fp8_head` up to date, in place."""
        if copy := self.fp8_head:
            head = self.model.head if isinstance(self.model, Decoder) else self.model.head_weight
            write(copy.matrix, head[: len(copy.weight)])


def target_shape(config: Config) -> Shape:
    """The shape of MODEL, which must not be a draft head."""
    name = f"model {config.model!r}"
    raw = read_config(locate(config.model, config.revision))
    # Only its tensors tell an EAGLE head from a Llama of one layer.
    weights = raw.get("num_hidden_layers") == 1 and not config.random_weights
    kind = read_source(config.model, config.revision, name, weights).kind
    if kind != "standalone":
        raise SetupError(
            f"{name} is a draft head ({kind}); pass it as --draft, and its target as MODEL"
        )
    return _quantised(read_shape(raw, name), config.quantization == "fp8")


def _quantised(shape: Shape, fp8: bool) -> Shape:
    """A checkpoint that is FP8 already is served as it is."""
    if fp8 and not shape.quantisation:
        return replace(shape, quantisation=Quantisation(on_load=True))
    return shape


def _rounds_draft(config: Config, shape: Shape, device: torch.device) -> bool:
    if config.draft_quantization == "auto":
        return shape.hidden >= FP8_DRAFT_WIDTH and overlapping(device)["OVERLAP"]
    return config.draft_quantization == "fp8"


def open_draft(config: Config, target: Shape, device: torch.device = _CPU) -> Draft | None:
    """The drafter as it would be served on `device`."""
    if config.draft is None or not config.speculates:
        return None
    name = f"drafter {config.draft!r}"
    source = read_source(config.draft, config.draft_revision, name, not config.random_weights)
    _check_flags(config, source)
    standalone = source.kind == "standalone"
    shape = read_shape(read_config(source.folder), name) if standalone else _head_shape(source)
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
    return Draft(source.kind, layout, model, _own_tensors(model, source), fp8_head)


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
    config: Config, source: Source, shape: Shape, target: Shape, fp8_group: int | None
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


def _head_shape(source: Source) -> Shape:
    """A head's config often starts as a copy of its target's, so the tensors overrule it."""
    block = source.kind in ("dflash", "dspark")
    layer = {"model_type": "qwen3" if block else "llama"} | source.layer
    layer["use_sliding_window"] = "sliding_attention" in source.settings.layer_types
    if source.midlayer:
        layer |= {"num_hidden_layers": 1, "layer_types": source.settings.layer_types[:1] or None}
    shape = read_shape(layer, source.name)
    fp8 = shape.quantisation if source.has("weight_scale", if_random=True) else None
    return replace(
        shape,
        mixture=shape.mixture if source.has(".experts.", if_random=True) else None,
        quantisation=fp8 and replace(fp8, on_load=True),
        qk_norm=block or source.has("q_norm", shape.qk_norm) or source.has("k_norm"),
        qkv_bias=source.has("q_proj.bias", shape.qkv_bias or source.settings.qkv_bias),
    )


def _reduced_vocabulary(source: Source, shape: Shape) -> int:
    """The rows of a head that covers part of the vocabulary, or 0."""
    head = (source.tensors or {}).get("lm_head.weight")
    stored = len(head) if head is not None and head.dim() else shape.vocab
    rows = source.settings.draft_vocab_size or stored
    if rows > shape.vocab:
        raise SetupError(f"{source.name} drafts {rows} tokens of a vocabulary of {shape.vocab}")
    return rows if rows < shape.vocab else 0


def _dflash_options(config: Config, source: Source, shape: Shape, target: Shape) -> DFlashOptions:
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
        mask_token = read_vocabulary(locate(config.model, config.revision)).get("<|MASK|>", -1)
    if not 0 <= mask_token < target.vocab:
        raise SetupError(f"{source.name} has no mask_token_id inside the target's vocabulary")
    causal = (bool(window) and not settings.sliding_window_non_causal for window in shape.windows)
    return DFlashOptions(
        taps=tuple(
            settings.aux_hidden_state_layer_ids
            or [layer + 1 for layer in settings.target_layer_ids]
            or default_dflash_taps(target.layers, shape.layers)
        ),
        target_hidden=target.hidden,
        block=block,
        mask_token=mask_token,
        causal=tuple(_or(settings.is_causal, by_type) for by_type in causal),
        root_predicts=root_predicts,
        draft_vocab=_reduced_vocabulary(source, shape),
        embedding_scale=settings.input_embedding_scale,
        logit_scale=settings.output_multiplier,
        logit_cap=max(settings.final_logit_softcapping, 0),
        markov_rank=_or(settings.markov_rank, 256 if source.speculators else 0) if dspark else 0,
        shared_window=source.speculators,
    )


def _eagle3_options(source: Source, shape: Shape, target: Shape) -> Eagle3Options:
    settings = source.settings
    listed = [layer + source.nested_taps for layer in settings.eagle_aux_hidden_state_layer_ids]
    taps = listed or default_eagle3_taps(target.layers)
    return Eagle3Options(
        taps=tuple(taps) if settings.use_aux_hidden_state else (target.layers,),
        target_hidden=target.hidden,
        own_embedding=source.has("embed_tokens."),
        draft_vocab=_reduced_vocabulary(source, shape) or shape.vocab * source.has("lm_head."),
        has_fc=settings.use_aux_hidden_state,
        norm_before_fc=settings.norm_before_fc,
        fc_norm=settings.fc_norm,
        norm_before_residual=settings.norm_before_residual,
        # SpecForge gives this key another meaning than everyone else.
        norm_output=bool(settings.norm_output) and not source.midlayer,
        norm_before_head=settings.norm_output is not False or not source.midlayer,
    )


def _check_fit(model: DraftHead, source: Source, target: Shape) -> None:
    shape, settings = model.shape, source.settings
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
    if not all(0 <= tap <= target.layers for tap in model.taps):
        raise SetupError(
            f"{source.name} reads layers {list(model.taps)}, but the target has {target.layers}"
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
        check_tokens(offsets_to_tokens(tensors["d2t"]), model.shape.vocab, f"{source.name}: d2t")
    return tensors


def _or(value: T | None, default: T) -> T:
    return default if value is None else value
