"""Where a starting target reads its weights: MODEL, or what the replica served before a restart."""

from torch import Tensor

from longstride.config import Config
from longstride.drafters.registry import target_config
from longstride.errors import SetupError
from longstride.hub import locate
from longstride.models.config import ModelConfig
from longstride.models.registry import with_stored_head
from longstride.state import FRESH_START_ADVICE, TargetState
from longstride.weights.files import open_tensors


class WeightSource:
    def __init__(self, config: Config) -> None:
        self._config, self._before = config, TargetState.read(config)
        self.name = f"model {self._before.folder if self._before else config.model!r}"

    def model_config(self) -> ModelConfig:
        """Read the config. Only for a tied model does that open, and download, the weights."""
        model_config = target_config(self._config)
        return (
            with_stored_head(model_config, self.open())
            if model_config.tie_word_embeddings
            else model_config
        )

    def open(self) -> dict[str, Tensor] | None:
        """Open the checkpoint's tensors, or return None for random weights."""
        config, before = self._config, self._before
        if not (before and before.folder):
            return None if config.random_weights else open_tensors(config.model, config.revision)
        try:
            return open_tensors(before.folder, None)
        except SetupError as error:
            raise SetupError(
                f"the weights that were served cannot come back: {error}; "
                f"put them back, or {FRESH_START_ADVICE}"
            ) from error

    def confirm(self, fingerprint: str) -> None:
        """Record the weights of a first start, and hold a later start to the record."""
        config, before = self._config, self._before
        if before and before.fingerprint != fingerprint:
            raise SetupError(
                f"{self.name} no longer holds the weights that were served, or its config, "
                "--hf-overrides, --dtype or --quantization has changed; "
                f"put them back, or {FRESH_START_ADVICE}"
            )
        if config.state_dir and not (before or config.random_weights):
            folder = locate(config.model, config.revision).resolve()  # A branch or a link can move.
            TargetState(str(folder), fingerprint).write(config)
