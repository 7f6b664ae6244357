import torch

from longstride_kernels.speculation.gather_hidden import gather_hidden
from tests.kernels.builders import ACCEPTED_PATH, STALE, accepted_round, in_each_dtype


@in_each_dtype
def test_gather_hidden_keeps_the_committed_rows_in_order(compare, dtype):
    round = accepted_round()
    hidden = torch.randn(round.num_tokens, 24).to(dtype)
    out = torch.full_like(hidden, STALE)
    compare(gather_hidden, hidden, round.batch, round.trees, round.accepted, round.paths, out)
    rows = [*ACCEPTED_PATH, 13, *range(26, 166)]
    assert torch.equal(out[: len(rows)], hidden[rows]) and out[len(rows) :].eq(STALE).all()
