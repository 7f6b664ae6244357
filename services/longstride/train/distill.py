"""A drafter in training: its loss, its optimisers and its held-out score."""

from typing import Any

import torch
from torch import Tensor

from longstride.drafters.dflash import DFlash
from longstride.drafters.eagle import Eagle3
from longstride.train.cuda_graph import GraphedStep
from longstride.train.data import TrainBatch
from longstride.train.rehearsal import following, rehearse
from longstride.weights.checkpoint import checkpoint_views
from longstride_kernels.gemm.fp8 import dequantize

LEARNING_RATE = 6e-3  # at a hidden size of 512; it falls with the square root of that
WARM_UP_STEPS = 30
EAGLE_TRAINED_DEPTH, EAGLE_SCORED_DEPTH = 4, 8
MAX_ROWS_A_SEQUENCE = 1024  # Attention costs the square of this.
DEPTH_DECAY = 0.82  # A depth matters only when all before it were right.


def _rows_a_step(model: DFlash | Eagle3) -> int:
    """As many predictions as keep a GPU busy, or as its free memory holds."""
    shape = model.config
    if not model.norm.weight.is_cuda:
        return 1024
    row_bytes = 12 * shape.vocab + 16 * shape.layers * (4 * shape.hidden + shape.intermediate)
    return max(min(torch.cuda.mem_get_info()[0] // 3 // row_bytes, 16384), 256)


class Student:
    def __init__(self, model: DFlash | Eagle3, sample: TrainBatch, context: int) -> None:
        self.model, self.steps, self.rows = model, 0, _rows_a_step(model)
        device = sample.tokens.device
        self._rope = model.config.rope_table(context + 64, device)
        self._depth = model.depth if isinstance(model, DFlash) else EAGLE_TRAINED_DEPTH
        self._weights = DEPTH_DECAY ** torch.arange(self._depth, device=device)
        # The target's channels differ in size by orders of magnitude. They are evened out here,
        # and the factors are folded into `fc` on export. The first position is an outlier.
        typical = sample.features[:, 1 : int(sample.ends.min())].float().flatten(0, 1)
        size = typical.square().mean(0).sqrt()
        self._scale = (1 / size.clamp(min=size.median() / 100)).to(sample.features.dtype)

        self._trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._masters = {name: p.detach().float().clone() for name, p in self._trained.items()}
        inner = {n for n, p in self._masters.items() if p.dim() == 2 and "markov" not in n}
        self._optimisers = [
            torch.optim.Muon(
                [p for name, p in self._masters.items() if name in inner],
                weight_decay=0.05,
                adjust_lr_fn="match_rms_adamw",
            ),
            torch.optim.AdamW(
                [p for name, p in self._masters.items() if name not in inner],
                betas=(0.9, 0.99),
                weight_decay=0,
                fused=True,
            ),
        ]
        for master in self._masters.values():
            master.grad = torch.zeros_like(master)
        self._differentiate = (
            GraphedStep(self._gradients) if device.type == "cuda" else self._gradients
        )

    def learn(self, lesson: TrainBatch, done: float) -> Tensor:
        """One step, `done` of the way through. Returns the loss."""
        loss = self._differentiate(lesson)
        self._update(done)
        return loss

    def _gradients(self, lesson: TrainBatch) -> Tensor:
        """Sets the gradients of the float32 weights, and returns the loss."""
        spans = lesson.ends - 1 - lesson.starts
        predictions = min(self.rows // len(spans), MAX_ROWS_A_SEQUENCE)
        count = max(predictions // self._depth // 8, 1) * 8
        # One root from each of `count` equal stretches of the answer.
        places = 0.999 * torch.rand(len(spans), count, device=spans.device)
        places += torch.arange(count, device=spans.device)
        roots = lesson.starts + (places / count * spans).long()

        logits = self._logits(lesson, roots, self._depth)
        columns = self._columns()[following(lesson.labels, roots, self._depth)]
        inside = roots[:, :, None] + torch.arange(self._depth, device=roots.device) + 1
        weights = self._weights * (inside < lesson.ends[:, :, None])
        wanted = following(lesson.probabilities, roots, self._depth) * (columns >= 0)
        scores = logits.log_softmax(-1).gather(-1, columns.clamp(min=0))
        loss = -((wanted * scores).sum(-1) * weights).sum() / weights.sum()
        gradients = torch.autograd.grad(loss, list(self._trained.values()))
        for master, gradient in zip(self._masters.values(), gradients, strict=True):
            assert master.grad is not None
            master.grad.copy_(gradient)
        torch.nn.utils.clip_grad_norm_(self._masters.values(), 1)
        return loss.detach()

    @torch.no_grad()
    def _update(self, done: float) -> None:
        self.steps += 1
        rate = LEARNING_RATE * (512 / max(self.model.config.hidden, 128)) ** 0.5
        rate *= min(self.steps / WARM_UP_STEPS, 1, max(1 - done, 0) / 0.7)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
        for weight, master in zip(self._trained.values(), self._masters.values(), strict=True):
            weight.copy_(master)

    @torch.no_grad()
    def score(self, exam: list[TrainBatch]) -> float:
        """Tokens a round, were these greedy answers decoded with this drafter as a chain."""
        tokens, rounds = map(sum, zip(*map(self._count_rounds, exam), strict=True))
        return tokens / rounds

    def _count_rounds(self, lesson: TrainBatch) -> tuple[int, int]:
        depth = self._depth if isinstance(self.model, DFlash) else EAGLE_SCORED_DEPTH
        sequences, length = lesson.tokens.shape
        first = int(lesson.starts.min())
        positions = torch.arange(first, length, device=lesson.tokens.device).expand(sequences, -1)
        runs = []
        for roots in positions.split(max(self.rows // depth // sequences, 1), dim=1):
            guesses = self._logits(lesson, roots, depth).argmax(-1)
            right = guesses == self._columns()[following(lesson.tokens, roots + 1, depth)]
            runs.append(1 + right.cumprod(-1).sum(-1))
        tokens = rounds = 0
        bounds = lesson.starts.flatten().tolist(), lesson.ends.flatten().tolist()
        for run, position, end in zip(torch.cat(runs, 1).tolist(), *bounds, strict=True):
            tokens += end - 1 - position
            while position < end - 1:
                position, rounds = position + run[position - first], rounds + 1
        return tokens, rounds

    def _logits(self, lesson: TrainBatch, roots: Tensor, depth: int) -> Tensor:
        features = lesson.features * self._scale
        return rehearse(self.model, self._rope, lesson.tokens, features, roots, depth)

    def _columns(self) -> Tensor:
        """For each token, its column of the logits, or -1."""
        tokens = torch.arange(self.model.config.vocab, device=self._rope.device)
        if (kept := self.model.vocabulary()) is None:
            return tokens
        return torch.full_like(tokens, -1).index_put((kept,), tokens[: len(kept)])

    def state(self) -> dict[str, Any]:
        optimisers = [optimiser.state_dict() for optimiser in self._optimisers]
        return {
            "steps": self.steps,
            "scale": self._scale,
            "masters": self._masters,
            "optimisers": optimisers,
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self._scale.copy_(state["scale"])
        for name, saved in state["masters"].items():
            self._trained[name].copy_(self._masters[name].copy_(saved))
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)

    def export(self) -> dict[str, Tensor]:
        """The checkpoint's tensors."""
        tensors = {key: dequantize(view) for key, view in checkpoint_views(self.model)}
        tensors["fc.weight"] = self._masters["fc.weight"] * self._scale
        if isinstance(self.model, Eagle3):
            tensors = {key.replace("layers.0.", "midlayer."): t for key, t in tensors.items()}
            tensors["t2d"] = self._columns() >= 0
        return {
            key: tensor.to("cpu", torch.bfloat16 if tensor.is_floating_point() else None, copy=True)
            for key, tensor in tensors.items()
        }
