"""Reads a model's default sampling settings and its EOS tokens.

They come from generation_config.json or, where that lacks a setting, from config.json.
"""

import json
import logging
from pathlib import Path
from typing import Any

from longstride.config import MAX_STOP_TOKENS
from longstride.errors import SetupError
from longstride.router.limits import VALUE_RANGES
from longstride.settings_file import read_config, read_settings, text_settings

log = logging.getLogger(__name__)

DEFAULT_SAMPLING = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
# Settings that change what transformers generates and are not applied here. The first are off
# when 0 or empty, and the others when 1.
_UNAPPLIED_UNLESS_ZERO = (
    "max_new_tokens", "min_new_tokens", "min_length", "stop_strings", "frequency_penalty",
    "presence_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "epsilon_cutoff",
    "eta_cutoff", "top_h", "penalty_alpha", "dola_layers", "bad_words_ids", "force_words_ids",
    "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "forced_bos_token_id",
    "forced_eos_token_id", "exponential_decay_length_penalty", "token_healing",
    "watermarking_config",
)  # fmt: skip
_UNAPPLIED_UNLESS_ONE = ("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty")


class GenerationConfig:
    """A model's checked settings. One of the wrong type or range is refused by name and file."""

    def __init__(self, folder: Path, hf_overrides: str | None = None) -> None:
        self._settings: dict[str, Any] = {}
        self._source_files: dict[str, Path] = {}
        config, generation = folder / "config.json", folder / "generation_config.json"
        files = {
            config: read_config(folder, hf_overrides) if config.exists() else {},
            generation: read_settings(generation) if generation.exists() else {},
        }
        for path, contents in files.items():
            saved = text_settings(contents)
            settings = {name: value for name, value in saved.items() if value is not None}
            self._settings |= settings
            self._source_files |= dict.fromkeys(settings, path)
        self.sampling = {
            name: self._read_number(name, default) for name, default in DEFAULT_SAMPLING.items()
        }
        if not isinstance(do_sample := self._settings.get("do_sample", True), bool):
            raise self._invalid_setting("do_sample", "true or false")
        if not do_sample and "temperature" not in self._settings:
            self.sampling["temperature"] = 0.0
        self.eos_ids = self._read_eos_ids()

    def check_eos_ids(self, tokenizer_size: int) -> None:
        """Refuse an EOS token that neither the tokenizer nor the embedding has."""
        embedding_rows = self._settings.get("vocab_size")
        size = max(tokenizer_size, embedding_rows if isinstance(embedding_rows, int) else 0)
        if any(token >= size for token in self.eos_ids):
            raise self._invalid_setting("eos_token_id", f"within the vocabulary of {size}")

    def log_unapplied(self) -> None:
        """Warn about the settings that transformers would follow and this server does not."""
        names = [name for name in _UNAPPLIED_UNLESS_ZERO if self._settings.get(name)]
        names += [name for name in _UNAPPLIED_UNLESS_ONE if self._settings.get(name, 1) != 1]
        if self._settings.get("do_sample") is False and self.sampling["temperature"]:
            names.append("do_sample")  # The temperature beside it prevails.
        if names:
            log.warning("the model's generation settings %s are not applied", ", ".join(names))

    def _read_number(self, name: str, default: float) -> float:
        value, (low, high) = self._settings.get(name, default), VALUE_RANGES[name]
        is_integer = isinstance(default, int)
        in_range = type(value) in (int, float) and low <= value <= high
        if not in_range or (is_integer and value % 1):
            kind = "a whole number" if is_integer else "a number"
            raise self._invalid_setting(name, f"{kind} from {low} to {high}")
        return type(default)(value)

    def _read_eos_ids(self) -> frozenset[int]:
        given = self._settings.get("eos_token_id", [])
        ids = given if isinstance(given, list) else [given]
        if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
            raise self._invalid_setting("eos_token_id", "a token id or a list of token ids")
        if len(set(ids)) >= MAX_STOP_TOKENS:  # The tokenizer may add its own.
            raise self._invalid_setting("eos_token_id", f"fewer than {MAX_STOP_TOKENS} token ids")
        return frozenset(ids)

    def _invalid_setting(self, name: str, expected: str) -> SetupError:
        value = json.dumps(self._settings[name])
        return SetupError(
            f"{name} in {self._source_files[name]} must be {expected}, not {value:.80}"
        )
