"""The drafters that have a model, and the choice among them for a checkpoint.

Suffix matching is not listed: it has no model, and runs beside whichever drafter is chosen.
"""

import logging
from dataclasses import replace

import torch

from longstride.config import MTP_PREFIX, Config
from longstride.drafters.base import Drafter, TrainableDrafter
from longstride.drafters.checkpoint import DraftCheckpoint, open_checkpoint
from longstride.drafters.dflash import DFlash
from longstride.drafters.dflash2 import DFlash2
from longstride.drafters.dspark import DSpark
from longstride.drafters.eagle import Eagle
from longstride.drafters.eagle3 import Eagle3
from longstride.drafters.mtp import MTP_FAMILIES, Mtp, declared_layers, has_head
from longstride.drafters.standalone import Standalone
from longstride.errors import SetupError
from longstride.hub import locate
from longstride.models.config import ModelConfig
from longstride.models.registry import open_model_config, with_fp8_on_load
from longstride.settings_file import read_config

log = logging.getLogger(__name__)

# In order of detection: a variant comes before the method that it extends.
DRAFTERS: list[type[Drafter]] = [Mtp, DSpark, DFlash2, DFlash, Eagle3, Eagle, Standalone]

_CPU = torch.device("cpu")


def open_drafter(
    config: Config, target: ModelConfig, device: torch.device = _CPU
) -> Drafter | None:
    """Build --draft, or else MODEL's own head, on the meta device, as `device` would serve it."""
    asked = config.speculative_algorithm
    if not config.speculates or asked == "ngram":
        return None
    if not config.names_drafter:
        return _default_drafter(config, target, device)
    drafter, checkpoint = _named_drafter(config)
    found = f"{checkpoint.name} is {drafter.method.upper()}"
    if asked not in ("auto", drafter.method, *drafter.other_names):
        raise SetupError(f"--speculative-algorithm is {asked.upper()}, but {found}")
    if config.speculative_dflash_block_size and not drafter.takes_block_size:
        takers = ", ".join(sorted(d.method.upper() for d in DRAFTERS if d.takes_block_size))
        raise SetupError(f"--speculative-dflash-block-size is for {takers}, but {found}")
    return drafter(checkpoint, target, config, device)


def open_replacement(config: Config, served: Drafter, folder: str) -> Drafter | None:
    """Build the drafter that a weight update offers in `folder`, or return None if it has none."""
    config = replace(config, draft=folder, draft_revision=None)
    if isinstance(served, Mtp):  # The folder may be the target's, with or without a head.
        config = replace(config, speculative_algorithm="mtp")
        if not has_head(open_mtp_head(config)):
            log.warning("%r has no MTP head, so the served one stays", folder)
            return None
    return open_drafter(config, served.target, served.runner.device)


def open_mtp_head(config: Config) -> DraftCheckpoint:
    """Open the `mtp.*` tensors of --draft, or else of MODEL. There may be none."""
    weights = not config.random_weights
    return open_checkpoint(
        *config.draft_source,
        config.draft_name,
        weights,
        prefix=MTP_PREFIX,
        hf_overrides=config.hf_overrides,  # The head is one more of the model's layers.
    )


def _named_drafter(config: Config) -> tuple[type[Drafter], DraftCheckpoint]:
    """Detect the kind of --draft, unless the flags ask for the MTP head inside a checkpoint."""
    asked, weights = config.speculative_algorithm, not config.random_weights
    if asked != Mtp.method:
        drafter, checkpoint = _detect(*config.draft_source, config.draft_name, weights)
        if drafter is not Mtp and not (asked in Mtp.other_names and has_head(checkpoint)):
            return drafter, checkpoint
    checkpoint = open_mtp_head(config)
    if weights and not has_head(checkpoint):
        raise SetupError(
            f"{checkpoint.name} has no MTP head, which would be tensors named {MTP_PREFIX}* in a "
            f"model of type {', '.join(MTP_FAMILIES)}; give another drafter with --draft"
        )
    return Mtp, checkpoint


def _default_drafter(config: Config, target: ModelConfig, device: torch.device) -> Drafter | None:
    """Build MODEL's own head if it has a usable one. Nobody asked for it, so it stops no start."""
    if target.model_type not in MTP_FAMILIES:
        return None
    try:
        checkpoint = open_mtp_head(config)
        if has_head(checkpoint) or (config.random_weights and declared_layers(checkpoint)):
            return Mtp(checkpoint, target, config, device)
        if declared_layers(checkpoint):
            log.warning("serving without MTP: config.json names a head, but its tensors are gone")
    except SetupError as error:
        if config.speculative_token_map:  # That is a request for the head.
            raise
        log.warning("serving without MTP: %s", error)
    return None


def trainable_drafters() -> dict[str, type[TrainableDrafter]]:
    return {each.method: each for each in DRAFTERS if issubclass(each, TrainableDrafter)}


def target_config(config: Config) -> ModelConfig:
    """Read the config of MODEL, and refuse a draft head that was given in its place."""
    overrides = config.hf_overrides
    name = f"model {config.model!r}" + (" with --hf-overrides" if overrides else "")
    settings = read_config(locate(config.model, config.revision), overrides)
    # Only its tensors tell an EAGLE head from a Llama of one layer.
    weights = settings.get("num_hidden_layers") == 1 and not config.random_weights
    drafter, _ = _detect(config.model, config.revision, name, weights, overrides)
    if drafter is not Standalone:
        raise SetupError(
            f"{name} is a draft head ({drafter.method}); "
            "pass it as --draft, and its target as MODEL"
        )
    model_config = open_model_config(config.model, config.revision, name, overrides)
    return with_fp8_on_load(model_config) if config.quantization == "fp8" else model_config


def _detect(
    model: str, revision: str | None, name: str, weights: bool, hf_overrides: str | None = None
) -> tuple[type[Drafter], DraftCheckpoint]:
    declarable = {each.method: each for each in DRAFTERS if each.has_speculators_layout}
    checkpoint = open_checkpoint(
        model, revision, name, weights, declarable, hf_overrides=hf_overrides
    )
    if declared := checkpoint.settings.speculators_model_type:
        return declarable[declared], checkpoint
    return next(each for each in DRAFTERS if each.detect(checkpoint)), checkpoint
