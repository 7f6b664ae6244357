"""One round on the target's rank 0: validate, forward, logits, sample, accept, commit.

`verify` gives the order. The stages that every rank runs are in model_runner.py.
"""

import functools
import operator

import torch
from torch import Tensor

from longstride.config import Config
from longstride.models.decoder import Decoder
from longstride.target_worker.model_runner import ModelRunner
from longstride.target_worker.sampling.grammar import GrammarCompiler
from longstride.target_worker.sampling.logprobs import LogprobsComputer, PendingLogprobs
from longstride.target_worker.sampling.masking import GrammarMasker
from longstride.target_worker.sampling.processors import (
    BIAS,
    PENALTIES,
    TRUNCATION,
    LogitsProcessors,
)
from longstride.v1.job_pb2 import Replica
from longstride.v1.worker_pb2 import Plan
from longstride.worker.future_map import Round
from longstride.worker.graphs import GraphRunner, Stage, num_rows_to_run
from longstride_kernels.sampling.gumbel_topk import gumbel_topk
from longstride_kernels.speculation.accept import accept
from longstride_kernels.speculation.lossy_accept import lossy_accept


class Verifier(ModelRunner):
    _run_logits: Stage  # replays the graph of `_logits`

    def __init__(
        self,
        config: Config,
        replica: Replica,
        model: Decoder,
        aux_layers: tuple[int, ...],
        compiler: GrammarCompiler,
    ) -> None:
        super().__init__(config, replica, model, aux_layers)
        shape = replica.max_logit_rows, replica.vocab_size
        self.logits = model.head.new_empty(shape, dtype=torch.float32)  # [L, V]
        self.logits_processors = LogitsProcessors(self.future_map, self.trees)
        self.grammar_masker = GrammarMasker(compiler, self.trees)
        self.logprobs = LogprobsComputer(self.future_map, self.trees, self.batch, self.paths)
        self._simulated_length = min(config.simulate_accept_length or 0, replica.max_run)

    def warm_up(self) -> None:
        super().warm_up()
        if self.logits.is_cuda:  # Compiles the kernels that run outside the graphs.
            self.logits_processors.apply(self.logits[:1], BIAS | PENALTIES | TRUNCATION, 1)
            self.grammar_masker.warm_up(self.logits)
            self.logprobs.compute_logprobs(self.logits[:1], self.paths[0, :1])

    def load(self, plan: Plan) -> Round:
        for admission in plan.admissions:
            self.logits_processors.admit(admission.future_index, admission.job)
            self.grammar_masker.admit(admission)
            self.logprobs.admit(admission)
        return super().load(plan)

    def verify(self, round: Round) -> list[PendingLogprobs]:
        """Enqueue the round, whose accepted tokens end up in `exchange.accepted`.

        Return the log-probabilities that its requests asked for. Grammar masks, logits processors
        and log-probabilities run between the graphs, and only in rounds that need them.
        """
        future_indices = [entry.future_index for entry in round.entries]
        processors = functools.reduce(
            operator.or_, (self.logits_processors.flags[i] for i in future_indices)
        )
        wants_logprobs = not self.logprobs.num_top_logprobs.keys().isdisjoint(future_indices)
        self._run_validate(1)
        # Other threads compute masks during the forward.
        has_grammar = self.grammar_masker.start_round(round)
        self._run_forward[round.mode](round.num_tokens)
        self._run_logits(round.num_nodes)
        raw_logits = logits = self.logits[: round.num_nodes]
        if wants_logprobs and (processors or has_grammar):
            raw_logits = logits.clone()
        if has_grammar:
            self.grammar_masker.apply(logits)
        self.logits_processors.apply(logits, processors, len(future_indices))
        if has_grammar:
            self.grammar_masker.trim_trees()
        self._run_sample_and_commit(round.num_nodes)
        if has_grammar:
            self.grammar_masker.finish_round(self.exchange.accepted_buffer)
        logprobs = []
        if wants_logprobs:
            logprobs.append(
                self.logprobs.compute_run_logprobs(round, raw_logits, self.exchange.accepted)
            )
        return [
            *logprobs,
            *self.logprobs.compute_prompt_logprobs(round, self.hidden_states, self.compute_logits),
        ]

    def tables_for_drafter(self) -> dict[str, Tensor]:
        """Return the embedding and any untied head, each [V, hidden], if the drafter uses them."""
        if not self.aux_layers:
            return {}
        head = {"head": self.model.head} if self.model.lm_head else {}
        return {"embedding": self.model.embed_tokens.weight} | head

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Write the logits of `hidden` [L, hidden] to the start of `logits`, and return those."""
        return self.model.compute_logits(hidden, out=self.logits[: len(hidden)])

    def _capture_logits(self, graphs: GraphRunner) -> None:
        self._run_logits = graphs.capture(self._logits, self.replica.max_logit_rows)

    def _logits(self, num_nodes: int) -> None:
        """Compute logits only at tree nodes. The last token of a prompt chunk counts as a root."""
        num_nodes = num_rows_to_run(num_nodes, self.trees.node_counts)
        self.compute_logits(self.hidden_states.index_select(0, self.trees.node_rows[:num_nodes]))

    def _sample_and_accept(self, num_nodes: int) -> None:
        """Sample the target's token at every node, and follow the drafts that equal those."""
        config, requests, trees = self.config, self.requests, self.trees
        logits = self.logits[:num_nodes]
        tokens, _ = gumbel_topk(
            logits, requests, trees.node_future_indices, trees.node_positions, 1
        )
        sampled, good_enough = tokens.view(-1), None
        if config.lossy:
            single = config.speculative_accept_threshold_single
            accumulated = config.speculative_accept_threshold_acc
            good_enough = lossy_accept(logits, requests, trees, sampled, single, accumulated)
        accepted, simulated = self.exchange.accepted, self._simulated_length
        accept(requests, self.entries, trees, sampled, accepted, self.paths, simulated, good_enough)
