"""Shares a round's rows out as draft nodes."""

from longstride.config import Config
from longstride.scheduler.request import Request
from longstride.v1.job_pb2 import Replica

# A GPU verifies this many rows in little more than the time of one.
GPU_ROWS = 128
# A crowd gets more rows, up to GPU_CROWD_ROWS, so that each tree keeps a few nodes.
GPU_CROWD_ROWS = 256
GPU_CROWD_DRAFTS = 3
GPU_MIN_PROBABILITY = 0.002
# On a CPU every row costs time, so only likely nodes pay.
CPU_ROWS = 16
CPU_MIN_PROBABILITY = 0.2
# Each node of a request with a grammar needs a mask from the host.
GRAMMAR_DRAFTS = 15


class Budget:
    def __init__(self, config: Config, replica: Replica) -> None:
        self.drafting = config.speculates  # cleared when the draft worker is lost
        self._fixed_nodes = config.speculative_num_draft_tokens
        self._max_drafts = replica.max_nodes - 1
        self._gpu = replica.device_type == "cuda"
        self.min_probability = GPU_MIN_PROBABILITY if self._gpu else CPU_MIN_PROBABILITY
        if self._fixed_nodes:
            self.min_probability = 0.0

    def drafts(self, decoding: list[Request], room: int) -> list[int]:
        """Draft nodes for each request, roots left out: at most `room` in all."""
        # The target supplies one token itself, so drafts cannot help with the last.
        helped = [request.speculates and request.tokens_left > 1 for request in decoding]
        trees = sum(helped)
        if not (self.drafting and trees):
            return [0] * len(decoding)
        each = min(self._worthwhile(len(decoding), trees), room // trees, self._max_drafts)
        with_grammar = each if self._fixed_nodes else min(each, GRAMMAR_DRAFTS)
        return [
            (with_grammar if request.has_grammar else each) if helps else 0
            for request, helps in zip(decoding, helped, strict=True)
        ]

    def _worthwhile(self, roots: int, trees: int) -> int:
        """Draft nodes for each tree, given room for any number."""
        if self._fixed_nodes:
            return self._fixed_nodes - 1
        rows = CPU_ROWS
        if self._gpu:
            rows = max(GPU_ROWS, min(GPU_CROWD_ROWS, roots + GPU_CROWD_DRAFTS * trees))
        return max(0, rows - roots) // trees
