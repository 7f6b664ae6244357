"""What a drafter implements.

A drafter is first built on the meta device, which is all that the target worker needs to plan
memory. The draft worker then calls `load` and `start`, and in each round `propose` and `extend`.
"""

import abc
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from longstride.config import Config
from longstride.drafters.checkpoint import DraftCheckpoint
from longstride.drafters.runner import DraftLimits, DraftRunner
from longstride.layers.linear import Linear
from longstride.layers.rotary import RopeTables
from longstride.models.base import Model
from longstride.models.config import ModelConfig
from longstride.models.decoder import Decoder
from longstride.models.loader import load_weights, read_weights
from longstride.models.registry import with_fp8_on_load
from longstride.weights.quantization.base import copy_weight
from longstride.weights.quantization.fp8 import empty_fp8
from longstride_kernels.pdl import pdl_options
from longstride_kernels.tables import MAX_RUN, Batch, Lattice

# The least hidden size that is quantized by default. FP8 adds a kernel to each product, which a
# narrower drafter's matrices are too small to pay for.
FP8_MIN_HIDDEN_SIZE = 2048


class TargetTables(NamedTuple):
    """The target's tensors that a draft head may use in place of its own."""

    embedding: Tensor  # [V, hidden]
    lm_head: Tensor  # [V, hidden]


class Drafter(abc.ABC):
    method: ClassVar[str]  # its name in flags, logs and metrics
    other_names: ClassVar[tuple[str, ...]] = ()  # values of --speculative-algorithm that it fits
    has_speculators_layout: ClassVar[bool] = False  # `method` is a `speculators_model_type`
    takes_block_size: ClassVar[bool] = False  # --speculative-dflash-block-size
    takes_token_map: ClassVar[bool] = False  # --speculative-token-map
    # 1 if position i takes token i + 1, as in EAGLE. The prefix cache then hashes that token too.
    token_shift: ClassVar[int] = 0
    # Whether `extend` also runs the newest token, whose logits then start the next tree.
    extends_through_root: ClassVar[bool] = False

    model: Model
    runner: DraftRunner  # from `start` on

    def __init__(
        self, checkpoint: DraftCheckpoint, target: ModelConfig, config: Config, device: torch.device
    ) -> None:
        """Build the model as it would be served on `device`, and check it against the target."""
        self.checkpoint, self.target, self.config = checkpoint, target, config
        model_config = self.read_config()
        self.quantized = _quantizes(config, model_config, device)
        self.model = self.build(with_fp8_on_load(model_config) if self.quantized else model_config)
        self.check_fit()
        # The 16-bit head stays beside this copy, since it may be the target's or an embedding.
        self.fp8_lm_head: Linear | None = None
        if self.quantized:
            with torch.device("meta"):
                self.fp8_lm_head = Linear(
                    model_config.hidden_size, self.vocab_size, method=empty_fp8
                )
        stored = checkpoint.tensors
        self.tensors = None if stored is None else self.select_tensors(stored)

    # Reading a checkpoint

    @classmethod
    @abc.abstractmethod
    def detect(cls, checkpoint: DraftCheckpoint) -> bool:
        """Whether the checkpoint is of this method, given that no earlier drafter claimed it."""

    @abc.abstractmethod
    def read_config(self) -> ModelConfig:
        """Return the settings of the model's decoder layers."""

    @abc.abstractmethod
    def build(self, model_config: ModelConfig) -> Model:
        """Build the model on the meta device."""

    def check_fit(self) -> None:  # noqa: B027
        """Raise SetupError if the model was made for another target."""

    def select_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return those of the checkpoint's tensors that fill the model, having checked them."""
        read_weights(self.model, tensors, self.checkpoint.name)
        return tensors

    # What the workers plan with

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """The target's layers whose input it reads. One past the last is the final state."""
        return ()

    @property
    @abc.abstractmethod
    def vocab_size(self) -> int:
        """The width of the draft logits, which is less than V if the head is pruned."""

    @abc.abstractmethod
    def limits(self, on_gpu: bool) -> DraftLimits: ...

    def shallower_depths(self, on_gpu: bool) -> list[int]:
        """The depths, besides the deepest, that save enough time to be worth their own graphs."""
        return [1, 2, 4, 8]

    def max_depth(self, default: int) -> int:
        """Return --speculative-num-steps or else `default`, within what a tree can hold."""
        nodes = min(self.config.speculative_num_draft_tokens or MAX_RUN, MAX_RUN)
        return max(min(self.config.speculative_num_steps or default, nodes - 1), 1)

    def frontier_size(self, on_gpu: bool) -> int:
        """Return --speculative-eagle-topk, or its default for the device."""
        wide = (self.config.speculative_num_draft_tokens or 0) > 64
        return self.config.speculative_eagle_topk or ((16 if wide else 8) if on_gpu else 2)

    # Serving

    def load(self, device: torch.device, dtype: torch.dtype, tables: TargetTables | None) -> None:
        """Fill the weights. `tables` is given if the drafter has `aux_layers`."""
        load_weights(self.model, self.tensors, "the drafter", device, dtype)
        if tables:
            self.share(tables)
        if self.fp8_lm_head:
            self.fp8_lm_head.to_empty(device=device)
        self.refresh()

    def share(self, tables: TargetTables) -> None:  # noqa: B027
        """Take the target's embedding and head in place of its own."""

    def refresh(self) -> None:
        """Renew, in place, what is derived from the weights. It is called after each update."""
        if self.fp8_lm_head:
            copy_weight(self.fp8_lm_head.matrix, self.lm_head_weight)

    @property
    @abc.abstractmethod
    def lm_head_weight(self) -> Tensor:
        """The output matrix [vocab_size, hidden], before any quantization."""

    @property
    def token_map(self) -> Tensor | None:
        """[vocab_size] int32: the token behind each logit. None if that is the logit's index."""
        return None

    @property
    def copies_target_head(self) -> bool:
        """Whether it may hold a quantized or pruned copy of the target's head."""
        is_pruned = self.takes_token_map and self.config.speculative_token_map
        return bool(self.aux_layers and (self.quantized or is_pruned))

    def start(self, runner: DraftRunner) -> None:
        """Take its KV pool. A subclass allocates its buffers here, before graphs are captured."""
        self.runner = runner

    @abc.abstractmethod
    def extend(self, layout: Batch, num_tokens: int, aux_hidden: Tensor) -> None:
        """Extend the KV over the first `num_tokens` of `layout`, which the target has committed.

        `aux_hidden` [T, len(aux_layers) * hidden] holds the target's states at those positions.
        With `token_shift`, each is paired with the next position's token. On a GPU, `num_tokens`
        includes padding.
        """

    @abc.abstractmethod
    def propose(self, lattice: Lattice, depth: int) -> None:
        """Fill the lattice to `depth` for as many entries as it has.

        State 0 lists the root's children. Suffix matching may then add states of its own.
        """


class TrainableDrafter(Drafter):
    """A drafter that `longstride train` can make. Its model reads `aux_hidden` through `fc`."""

    @property
    @abc.abstractmethod
    def train_depth(self) -> int:
        """The number of depths that the loss covers."""

    @property
    def eval_depth(self) -> int:
        """The length of the chain that is scored on held-out answers."""
        return self.train_depth

    @classmethod
    @abc.abstractmethod
    def new_config(cls, target: ModelConfig, token_counts: Tensor) -> dict[str, Any]:
        """Return the config.json of a new drafter. `token_counts` [V] is of the answers."""

    @abc.abstractmethod
    def init_weights(self, target: Decoder, token_counts: Tensor) -> None:
        """Move the model to the target's device, and give it its first weights."""

    @abc.abstractmethod
    def unroll(
        self, rope: RopeTables, tokens: Tensor, aux_hidden: Tensor, roots: Tensor, depth: int
    ) -> Tensor:
        """Draft as in serving, but with gradients, and from many roots of a sequence at once.

        `tokens` is [sequences, length], `aux_hidden` [sequences, length, features], and `roots`
        [sequences, roots] holds positions. Each depth is given the true tokens before it, and the
        target's states only before the root. Return logits [sequences, roots, depth, vocab_size].
        """

    def score_labels(
        self, rope: RopeTables, tokens: Tensor, aux_hidden: Tensor, roots: Tensor, labels: Tensor
    ) -> Tensor:
        """Return the log-probabilities that training raises, in the shape of `labels`.

        `labels` [sequences, roots, depth, k] indexes the logits. The rest is as for `unroll`.
        """
        logits = self.unroll(rope, tokens, aux_hidden, roots, labels.shape[2])
        return logits.log_softmax(-1).gather(-1, labels)

    def learning_rate_factor(self, parameter: str) -> float:
        """Return what the learning rate is multiplied by for this parameter."""
        return 1

    def is_lookup_table(self, parameter: str) -> bool:
        """Whether a matrix has a row for each token, which Muon does not suit."""
        return False

    def export(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Rename and complete the model's tensors as the method's standard layout has them."""
        return tensors


def draft_depths(drafter: Drafter | None, on_gpu: bool) -> list[int]:
    """Return the depths that the scheduler chooses among. 0 is suffix matching alone."""
    if not drafter:
        return [0]
    config, deepest = drafter.config, drafter.limits(on_gpu).depth
    if config.speculative_num_steps or config.speculative_num_draft_tokens:
        return [deepest]
    shallower = [depth for depth in drafter.shallower_depths(on_gpu) if depth < deepest]
    return [*([] if config.no_suffix else [0]), *shallower, deepest]


def _quantizes(config: Config, model_config: ModelConfig, device: torch.device) -> bool:
    if config.draft_quantization == "auto":
        is_hopper_class = pdl_options(device)["USE_PDL"]
        return model_config.hidden_size >= FP8_MIN_HIDDEN_SIZE and is_hopper_class
    return config.draft_quantization == "fp8"
