"""Multi-token prediction (MTP): the head that Qwen3.5 and Qwen3-Next checkpoints carry.

It drafts as EAGLE does, with one of the target's own full-attention layers. Position i takes token
i + 1 and the target's final state at i. A draft token takes the head's normed output at its parent.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from longstride.config import MTP_PREFIX
from longstride.drafters.checkpoint import DraftCheckpoint, aliased
from longstride.drafters.eagle import Eagle
from longstride.drafters.head import DraftHead, rotary_attention
from longstride.errors import SetupError
from longstride.layers.args import LayerArgs
from longstride.layers.forward_batch import ForwardBatch
from longstride.layers.linear import Linear
from longstride.models.base import DecoderLayer
from longstride.models.config import LayerSpec, ModelConfig
from longstride.models.registry import read_model_config
from longstride.settings_file import text_settings
from longstride.weights.quantization.base import LinearMethod
from longstride.weights.settings import StrictSettings, Unsupported, refuse_unsupported, validate

# Other families' heads, such as DeepSeek's, have other norms and tensors.
MTP_FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
_UNSUPPORTED = {
    "mtp_use_dedicated_embeddings": Unsupported("an MTP head with its own embedding"),
    "mtp_num_experts_per_tok": Unsupported("an MTP head that routes unlike its model"),
}


class MtpSettings(StrictSettings):
    # Qwen3-Next has a head but neither key, and fine-tunes keep the key when they lose the head.
    num_layers: int | None = aliased(
        "mtp_num_hidden_layers", "num_nextn_predict_layers", default=None
    )


class _Predictor(nn.Module):
    def __init__(self, spec: LayerSpec, args: LayerArgs, method: LinearMethod | None) -> None:
        super().__init__()
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = args.norm(), args.norm()
        self.fc = Linear(2 * args.hidden_size, args.hidden_size, False, method)
        self.layers = nn.ModuleList([DecoderLayer(spec, args)])
        self.norm = args.norm()

    def forward(self, embedded: Tensor, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        """The inputs and the output are [T, hidden]."""
        both = torch.cat(
            [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1
        )
        x, residual, _ = self.layers[0](self.fc(both), None, batch)
        return self.norm(x, residual)


class MtpModel(DraftHead):
    """Its tensors keep their `mtp.`, so that an update cannot mistake the target's for them."""

    checkpoint_prefix = MTP_PREFIX

    def __init__(self, config: ModelConfig, aux_layer: int, method: LinearMethod | None) -> None:
        super().__init__(config, (aux_layer,))
        self.mtp = _Predictor(config.layers[0], self.layer_args(0), method)

    def forward(self, tokens: Tensor, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        return self.mtp(self.embed(tokens), hidden, batch)


class Mtp(Eagle):
    method = "mtp"
    other_names = ("eagle",)  # SGLang calls it that too.
    # Less than EAGLE's, since each depth reads the whole LM head: in the 27B model, three quarters
    # of its bytes. A frontier shares that read, so it is as wide as EAGLE's.
    default_depth = 6

    @classmethod
    def detect(cls, checkpoint: DraftCheckpoint) -> bool:
        """A whole model is not taken for its head, unless a flag asks for that."""
        return has_head(checkpoint) and not checkpoint.mentions("layers.0.linear_attn.")

    def read_config(self) -> ModelConfig:
        checkpoint, name = self.checkpoint, self.checkpoint.name
        config = read_model_config(checkpoint.raw, name)
        if config.model_type not in MTP_FAMILIES:
            raise SetupError(
                f"{name} is {config.model_type}, but MTP (NEXTN) is supported only for "
                + ", ".join(MTP_FAMILIES)
            )
        refuse_unsupported(_UNSUPPORTED, text_settings(checkpoint.raw), name)
        if (count := declared_layers(checkpoint)) > 1:
            raise SetupError(f"{name} has {count} MTP layers, but only one is supported")
        layer = LayerSpec(rotary_attention(config), config.layers[0].mlp)
        return replace(config, layers=(layer,), quantization=self.stored_quantization(config))

    def build_head(self, model_config: ModelConfig) -> DraftHead:
        return MtpModel(model_config, self.target.num_layers, self.linear_method)


def has_head(checkpoint: DraftCheckpoint) -> bool:
    """Whether it holds the tensors of an MTP head."""
    return any(key.startswith(MTP_PREFIX) for key in checkpoint.tensors or ())


def declared_layers(checkpoint: DraftCheckpoint) -> int:
    """Return the number of MTP layers that its config names."""
    return validate(MtpSettings, text_settings(checkpoint.raw), checkpoint.name).num_layers or 0
