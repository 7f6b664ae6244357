"""Works out what kind of drafter a checkpoint holds, and whether it fits the target."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from longstride.config import Config
from longstride.errors import SetupError
from longstride.hub import locate
from longstride.models.checkpoint import match_tensors, open_tensors
from longstride.models.decoder import Decoder
from longstride.models.dflash import DFlash, DFlashOptions
from longstride.models.draft_head import DraftHead
from longstride.models.eagle import Eagle, Eagle3, Eagle3Options
from longstride.models.shape import Shape, read_config, read_shape

# Variants that are not served, and what gives each away in architectures or tensor names.
_REFUSED = {
    "DFlash2": r"(?i)dflash2|candidate_selector\.|attention_conv\.",
    "Domino": r"domino|prefix_gru\.|corrector\.",
    "LiLiCorr": r"(?i)lilicorr",
    "DMTP": r"mtp_prefix_conditioner\.",
    "DFly": r"dfly_layers\.",
    "MTP (NEXTN)": r"eh_proj\.|(?i:nextn)",
    "Medusa": r"(?i)medusa",
    "DSpark with a gated Markov head": r"markov_head\.gate_proj",
    "DSpark with a recurrent Markov head": r"markov_head\.joint_proj",
}
# Other spellings of a head's tensors.
_RENAMED = {
    r"^midlayer\.": "layers.0.",
    r"^(layers\.[1-9]\d*)\.hidden_norm\.": r"\1.input_layernorm.",
    r"^aux_norm_low\.": "fc_norm.0.",
    r"^aux_norm_mid\.": "fc_norm.1.",
    r"^aux_norm_high\.": "fc_norm.2.",
}
# Used only in training, or to shorten a chain.
_UNUSED = ("t2d", "confidence_head.", "verifier_")


@dataclass(frozen=True)
class Draft:
    kind: str  # dflash, dspark, eagle, eagle3 or standalone
    layout: str  # original or speculators
    model: DFlash | Eagle | Eagle3 | Decoder  # on the meta device until it is materialised
    tensors: dict[str, Tensor] | None  # None with random weights

    @property
    def taps(self) -> tuple[int, ...]:
        return self.model.taps if isinstance(self.model, DraftHead) else ()


def open_draft(config: Config, target: Shape) -> Draft | None:
    if config.draft is None or not config.speculates:
        return None
    name, folder = f"drafter {config.draft!r}", locate(config.draft, config.draft_revision)
    raw = read_config(folder)
    tensors = None if config.random_weights else open_tensors(config.draft, config.draft_revision)
    for old, new in _RENAMED.items():
        tensors = tensors and {re.sub(old, new, key): value for key, value in tensors.items()}
    kind = _detect(raw, list(tensors or ()), name)
    layout = "speculators" if "speculators_model_type" in raw else "original"
    family = "qwen3" if kind in ("dflash", "dspark") else "llama"
    layer = {"model_type": family} | raw.get("transformer_layer_config", raw)
    settings = layer | raw | (raw.get("dflash_config") or {})
    shape = read_shape(layer, name)

    source = _Source(name, settings, layout, tensors, shape, target)
    target_folder = locate(config.model, config.revision)
    model: DFlash | Eagle | Eagle3 | Decoder
    with torch.device("meta"):
        if kind == "standalone":
            _check_tokenizers(folder, target_folder, source)
            model = Decoder(shape)
        else:
            build = {"eagle": _eagle, "eagle3": _eagle3}.get(kind)
            model = build(source) if build else _dflash(source, kind, target_folder)
            _check_fit(model, source)
    if tensors is not None:
        wanted = model.state_dict()
        optional = (*_UNUSED, "d2t", "embed_tokens.")
        tensors = {k: v for k, v in tensors.items() if k in wanted or not k.startswith(optional)}
        match_tensors(model, tensors, name)
    return Draft(kind, layout, model, tensors)


@dataclass(frozen=True)
class _Source:
    name: str
    settings: dict[str, Any]  # nested sections merged with the top level
    layout: str
    tensors: dict[str, Tensor] | None
    shape: Shape
    target: Shape

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.settings.get(key) is None else self.settings[key]

    def rows(self, tensor: str, if_random: int = 0) -> int:
        """The rows of a tensor that a checkpoint may lack."""
        return if_random if self.tensors is None else len(self.tensors.get(tensor, ()))

    @property
    def draft_vocab(self) -> int:
        """The rows of the drafter's own head, or 0."""
        declared = self.get("draft_vocab_size", 0)
        return self.rows("lm_head.weight", declared if declared < self.target.vocab else 0)


def _detect(raw: dict[str, Any], keys: list[str], name: str) -> str:
    declared = raw.get("speculators_model_type")
    architectures = " ".join(raw.get("architectures") or [])
    projector = (raw.get("dflash_config") or {}).get("projector_type")
    evidence = f"{declared} {architectures} {projector} {' '.join(keys)}"
    for variant, pattern in _REFUSED.items():
        if re.search(pattern, evidence):
            raise SetupError(f"{name} is a {variant} drafter, which is not supported")
    if declared not in (None, "dflash", "dspark", "eagle3"):
        raise SetupError(f"{name} is a speculators {declared!r} drafter, which is not supported")
    if declared:
        return declared
    if "dflash_config" in raw or "hidden_norm.weight" in keys:
        return "dspark" if re.search("(?i)dspark|markov_head", evidence) else "dflash"
    if "layers.0.hidden_norm.weight" in keys or "Eagle3" in architectures:
        return "eagle3"
    return "eagle" if "fc.weight" in keys or "Eagle" in architectures else "standalone"


def _dflash(source: _Source, kind: str, target_folder: Path) -> DFlash:
    shape, layers, get = source.shape, source.target.layers, source.get
    if get("num_target_layers", layers) != layers:
        raise SetupError(
            f"{source.name} was trained for a target of {get('num_target_layers')} layers, "
            f"but this one has {layers}"
        )
    speculators = source.layout == "speculators"
    sliding = [kind == "sliding_attention" for kind in get("layer_types", [""] * shape.layers)]
    causal = [slides and not get("sliding_window_non_causal") for slides in sliding]
    mask_token = get("mask_token_id", _vocabulary(target_folder).get("<|MASK|>"))
    if mask_token is None or not 0 <= mask_token < source.target.vocab:
        raise SetupError(f"{source.name} has no mask_token_id inside the target's vocabulary")
    options = DFlashOptions(
        taps=tuple(
            get("aux_hidden_state_layer_ids")
            or [layer + 1 for layer in get("target_layer_ids", [])]
            or default_dflash_taps(layers, shape.layers)
        ),
        target_hidden=source.target.hidden,
        block=get("block_size", 8 if speculators else 16),
        mask_token=mask_token,
        causal=tuple(bool(get("is_causal", by_type)) for by_type in causal),
        root_predicts=get("sample_from_anchor", kind == "dspark"),
        draft_vocab=source.draft_vocab if source.draft_vocab < source.target.vocab else 0,
        embedding_scale=get("input_embedding_scale", 1),
        logit_scale=get("output_multiplier", 1),
        logit_cap=get("final_logit_softcapping", 0),
        markov_rank=get("markov_rank", 256 if speculators else 0) if kind == "dspark" else 0,
    )
    return DFlash(replace(shape, qk_norm=True), options)


def default_dflash_taps(target_layers: int, layers: int) -> list[int]:
    if layers == 1:
        return [1 + target_layers // 2]
    return [1 + round(1 + i * (target_layers - 4) / (layers - 1)) for i in range(layers)]


def default_eagle3_taps(target_layers: int) -> list[int]:
    return [2, target_layers // 2, target_layers - 3]


def _eagle(source: _Source) -> Eagle:
    shape = replace(source.shape, qkv_bias=source.get("qkv_bias", source.shape.qkv_bias))
    return Eagle(shape, source.target.layers, bool(source.rows("fc.bias", source.get("bias", 1))))


def _eagle3(source: _Source) -> Eagle3:
    get, layers = source.get, source.target.layers
    nested = get("eagle_config", {})
    has_fc = nested.get("use_aux_hidden_state", True)
    taps = (
        [layer + 1 for layer in nested.get("eagle_aux_hidden_state_layer_ids") or []]
        or get("eagle_aux_hidden_state_layer_ids")
        or default_eagle3_taps(layers)
    )
    options = Eagle3Options(
        taps=tuple(taps) if has_fc else (layers,),
        target_hidden=source.target.hidden,
        own_embedding=bool(source.rows("embed_tokens.weight")),
        draft_vocab=source.draft_vocab,
        has_fc=has_fc,
        norm_before_fc=get("norm_before_fc", nested.get("norm_before_fc", False)),
        fc_norm=get("fc_norm", get("use_aux_norm", False)),
        norm_before_residual=get("norm_before_residual", False),
        norm_output=get("norm_output", False),
    )
    return Eagle3(source.shape, options)


def _check_fit(model: DraftHead, source: _Source) -> None:
    shape, target = source.shape, source.target
    self_contained = model.embed_tokens and model.lm_head
    hidden = source.get("target_hidden_size", shape.hidden) if self_contained else shape.hidden
    for what, its, ours in (
        ("hidden size", hidden, target.hidden),
        ("vocabulary", shape.vocab, target.vocab),
    ):
        if its != ours:
            raise SetupError(
                f"{source.name} is made for a target with {what} {its}, but this one has {ours}"
            )
    if not all(0 <= tap <= target.layers for tap in model.taps):
        raise SetupError(
            f"{source.name} reads layers {list(model.taps)}, but the target has {target.layers}"
        )


def _vocabulary(folder: Path) -> dict[str, int]:
    path = folder / "tokenizer.json"
    return Tokenizer.from_file(str(path)).get_vocab() if path.is_file() else {}


def _check_tokenizers(folder: Path, target_folder: Path, source: _Source) -> None:
    """One vocabulary may extend the other, and the tables may differ by padding."""
    small, large = sorted([_vocabulary(folder), _vocabulary(target_folder)], key=len)
    sizes = source.shape.vocab, source.target.vocab
    if not small.items() <= large.items() or (not small and abs(sizes[0] - sizes[1]) > 1024):
        raise SetupError(
            f"{source.name} and the target use different tokenizers "
            f"(vocabularies of {sizes[0]} and {sizes[1]})"
        )
