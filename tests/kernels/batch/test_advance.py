from longstride_kernels.batch.advance import advance
from longstride_kernels.tables import FINISH_LENGTH, FINISH_STOP
from tests.kernels.builders import accepted_round


def test_advance_applies_the_runs(compare):
    round = accepted_round()
    requests, future_indices = round.requests, round.future_indices
    requests.finished[future_indices[3]] = FINISH_LENGTH
    compare(advance, requests, round.entries, round.accepted)
    assert requests.tokens[future_indices[0], 13:20].eq(2).all()
    assert requests.num_computed_tokens[future_indices].tolist() == [19, 31, 3, 140]
    assert requests.num_tokens[future_indices].tolist() == [20, 32, 3, 200]
    assert requests.finished[future_indices].tolist() == [0, FINISH_STOP, 0, FINISH_LENGTH]
