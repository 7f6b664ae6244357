"""A smaller model of any family, with the target's tokenizer. It reads no hidden states."""

from torch import Tensor, nn

from longstride.drafters.autoregressive import AutoregressiveDrafter
from longstride.drafters.checkpoint import DraftCheckpoint
from longstride.drafters.runner import DraftRunner
from longstride.errors import SetupError
from longstride.hub import locate
from longstride.layers.forward_batch import ForwardBatch
from longstride.models.config import ModelConfig
from longstride.models.decoder import Decoder
from longstride.models.registry import build_model, open_model_config, with_stored_head
from longstride.models.vocabularies import check_tokenizers
from longstride_kernels.gemm.linear import linear


class Standalone(AutoregressiveDrafter):
    method = "standalone"
    extends_through_root = True
    default_depth = 4  # A whole model's pass costs more than a head's.
    model: Decoder

    @classmethod
    def detect(cls, checkpoint: DraftCheckpoint) -> bool:
        return True

    def read_config(self) -> ModelConfig:
        config, checkpoint = self.config, self.checkpoint
        assert config.draft
        model_config = open_model_config(config.draft, config.draft_revision, checkpoint.name)
        if model_config.is_hybrid:  # Each node of its frontier would need a state of its own.
            raise SetupError(
                f"{checkpoint.name} is a hybrid model ({model_config.model_type}), whose recurrent "
                "layers cannot draft a tree; for its MTP head, pass --speculative-algorithm NEXTN"
            )
        return with_stored_head(model_config, checkpoint.tensors)

    def build(self, model_config: ModelConfig) -> Decoder:
        return build_model(model_config)

    def check_fit(self) -> None:
        folders = self.checkpoint.folder, locate(self.config.model, self.config.revision)
        sizes = self.model.config.vocab_size, self.target.vocab_size
        check_tokenizers(folders, sizes, self.checkpoint.name)

    @property
    def vocab_size(self) -> int:
        """The two models' tables may differ by padding."""
        return min(self.model.config.vocab_size, self.target.vocab_size)

    @property
    def lm_head_weight(self) -> Tensor:
        return self.model.head[: self.vocab_size]

    def start(self, runner: DraftRunner) -> None:
        super().start(runner)
        self._head = nn.Parameter(self.lm_head_weight, False)  # A CPU prepacks only parameters.

    def forward(self, tokens: Tensor, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        return self.model(tokens.clamp(max=self.vocab_size - 1), batch)[0]

    def compute_logits(self, states: Tensor) -> Tensor:
        fp8 = self.fp8_lm_head
        return self.model.scale_logits(fp8(states) if fp8 else linear(states, self._head, None))
