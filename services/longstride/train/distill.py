"""A drafter in training: its distillation loss, its optimizers and its held-out score."""

from typing import Any

import torch
from torch import Tensor

from longstride.drafters.base import TrainableDrafter
from longstride.drafters.training import rows_from
from longstride.layers.rotary import RopeTables
from longstride.models.config import ModelConfig
from longstride.models.loader import checkpoint_views
from longstride.train.cuda_graph import GraphedStep
from longstride.train.data import TrainBatch
from longstride.weights.quantization.base import dense

LEARNING_RATE = 6e-3  # at a hidden size of 512; it falls with the square root of that
WARM_UP_STEPS = 30
MAX_PREDICTIONS_PER_SEQUENCE = 1024  # Attention costs the square of this.
DEPTH_DECAY = 0.82  # A depth matters only when all before it were right.


def _predictions_per_step(config: ModelConfig, device: torch.device) -> int:
    """Return as many predictions as keep a GPU busy, or as its free memory holds."""
    if device.type != "cuda":
        return 1024
    activations = config.num_layers * (4 * config.hidden_size + config.intermediate_size)
    bytes_each = 12 * config.vocab_size + 16 * activations
    return max(min(torch.cuda.mem_get_info()[0] // 3 // bytes_each, 16384), 256)


class Student:
    """Trains float32 master weights, and copies them to the model after each step."""

    def __init__(self, drafter: TrainableDrafter, sample: TrainBatch, context: int) -> None:
        self.drafter, self.model, device = drafter, drafter.model, sample.tokens.device
        self.steps, self.predictions_per_step = 0, _predictions_per_step(self.model.config, device)
        self._rope = RopeTables(context + 64, device)
        self._depth_weights = DEPTH_DECAY ** torch.arange(drafter.train_depth, device=device)
        # The target's channels differ in size by orders of magnitude. They are evened out here,
        # and the factors are folded into `fc` on export. The first position is an outlier.
        typical = sample.aux_hidden[:, 1 : int(sample.ends.min())].float().flatten(0, 1)
        rms = typical.square().mean(0).sqrt()
        self._input_scale = (1 / rms.clamp(min=rms.median() / 100)).to(sample.aux_hidden.dtype)

        self._trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self._masters = {name: p.detach().float().clone() for name, p in self._trained.items()}
        matrices = {
            name
            for name, master in self._masters.items()
            if master.dim() == 2 and not drafter.is_lookup_table(name)
        }
        self._optimizers = [
            torch.optim.Muon(
                self._parameter_groups(matrices),
                weight_decay=0.05,
                adjust_lr_fn="match_rms_adamw",
            ),
            torch.optim.AdamW(
                self._parameter_groups(self._masters.keys() - matrices),
                betas=(0.9, 0.99),
                weight_decay=0,
                fused=True,
            ),
        ]
        for master in self._masters.values():
            master.grad = torch.zeros_like(master)
        self._run_backward = (
            GraphedStep(self._backward) if device.type == "cuda" else self._backward
        )

    def _parameter_groups(self, names: set[str]) -> list[dict[str, Any]]:
        """Group these master weights by their factor of the learning rate."""
        groups: dict[float, list[Tensor]] = {}
        for name, master in self._masters.items():
            if name in names:
                groups.setdefault(self.drafter.learning_rate_factor(name), []).append(master)
        return [{"params": masters, "factor": factor} for factor, masters in groups.items()]

    def step(self, batch: TrainBatch, progress: float) -> Tensor:
        """Take one optimizer step, `progress` of the way through the run. Return the loss."""
        loss = self._run_backward(batch)
        self._update(progress)
        return loss

    def _backward(self, batch: TrainBatch) -> Tensor:
        """Set the gradients of the master weights, and return the loss."""
        depth, spans = self.drafter.train_depth, batch.ends - 1 - batch.starts
        predictions = min(self.predictions_per_step // len(spans), MAX_PREDICTIONS_PER_SEQUENCE)
        num_roots = max(predictions // depth // 8, 1) * 8
        # One root from each of `num_roots` equal stretches of the answer.
        offsets = 0.999 * torch.rand(len(spans), num_roots, device=spans.device)
        offsets += torch.arange(num_roots, device=spans.device)
        roots = batch.starts + (offsets / num_roots * spans).long()

        labels = self._logit_indices()[rows_from(batch.labels, roots, depth)]
        positions = roots[:, :, None] + torch.arange(depth, device=roots.device) + 1
        weights = self._depth_weights * (positions < batch.ends[:, :, None])
        teacher = rows_from(batch.probabilities, roots, depth) * (labels >= 0)
        logprobs = self.drafter.score_labels(*self._inputs(batch), roots, labels.clamp(min=0))
        loss = -((teacher * logprobs).sum(-1) * weights).sum() / weights.sum()
        gradients = torch.autograd.grad(loss, list(self._trained.values()))
        for master, gradient in zip(self._masters.values(), gradients, strict=True):
            assert master.grad is not None
            master.grad.copy_(gradient)
        torch.nn.utils.clip_grad_norm_(self._masters.values(), 1)
        return loss.detach()

    @torch.no_grad()
    def _update(self, progress: float) -> None:
        self.steps += 1
        rate = LEARNING_RATE * (512 / max(self.model.config.hidden_size, 128)) ** 0.5
        rate *= min(self.steps / WARM_UP_STEPS, 1, max(1 - progress, 0) / 0.7)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group.get("factor", 1)  # An older save has no factors.
            optimizer.step()
        for weight, master in zip(self._trained.values(), self._masters.values(), strict=True):
            weight.copy_(master)

    @torch.no_grad()
    def evaluate(self, batches: list[TrainBatch]) -> float:
        """Return the tokens a round that a chain would give in decoding these greedy answers."""
        tokens, rounds = map(sum, zip(*map(self._count_rounds, batches), strict=True))
        return tokens / rounds

    def _count_rounds(self, batch: TrainBatch) -> tuple[int, int]:
        """Return the answers' tokens, and the rounds that they would take."""
        depth, (sequences, length) = self.drafter.eval_depth, batch.tokens.shape
        first = int(batch.starts.min())
        positions = torch.arange(first, length, device=batch.tokens.device).expand(sequences, -1)
        run_lengths = []
        for roots in positions.split(
            max(self.predictions_per_step // depth // sequences, 1), dim=1
        ):
            drafts = self.drafter.unroll(*self._inputs(batch), roots, depth).argmax(-1)
            is_right = drafts == self._logit_indices()[rows_from(batch.tokens, roots + 1, depth)]
            run_lengths.append(1 + is_right.cumprod(-1).sum(-1))
        tokens = rounds = 0
        bounds = batch.starts.flatten().tolist(), batch.ends.flatten().tolist()
        for lengths, position, end in zip(torch.cat(run_lengths, 1).tolist(), *bounds, strict=True):
            tokens += end - 1 - position
            while position < end - 1:
                position, rounds = position + lengths[position - first], rounds + 1
        return tokens, rounds

    def _inputs(self, batch: TrainBatch) -> tuple[RopeTables, Tensor, Tensor]:
        """Return the first arguments of the drafter's `unroll`."""
        return self._rope, batch.tokens, batch.aux_hidden * self._input_scale

    def _logit_indices(self) -> Tensor:
        """Return [V]: each token's index in the draft logits, or -1 if the head leaves it out."""
        tokens = torch.arange(self.model.config.vocab_size, device=self._rope.device)
        if (kept := self.drafter.token_map) is None:
            return tokens
        return torch.full_like(tokens, -1).index_put((kept,), tokens[: len(kept)])

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "scale": self._input_scale,
            "masters": self._masters,
            "optimisers": [optimizer.state_dict() for optimizer in self._optimizers],
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self._input_scale.copy_(state["scale"])
        for name, saved in state["masters"].items():
            self._trained[name].copy_(self._masters[name].copy_(saved))
        for optimizer, saved in zip(self._optimizers, state["optimisers"], strict=True):
            optimizer.load_state_dict(saved)

    def export(self) -> dict[str, Tensor]:
        """Return the checkpoint's tensors, on the host and in bfloat16."""
        tensors = {key: dense(view) for key, view in checkpoint_views(self.model)}
        tensors["fc.weight"] = self._masters["fc.weight"] * self._input_scale
        return {
            key: tensor.to("cpu", torch.bfloat16 if tensor.is_floating_point() else None, copy=True)
            for key, tensor in self.drafter.export(tensors).items()
        }
