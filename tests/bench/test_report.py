from longstride.bench.report import summarize
from longstride.bench.timing import Timing


def test_decode_rates_exclude_the_prefill():
    timings = [Timing(0, 1, 3, 10, 0, 21, 5), Timing(0, 2, 5, 10, 5, 41, 15)]
    stats = summarize(timings)
    assert stats["user_tokens_per_s"] == 60 / 5
    assert stats["tokens_per_round"] == 60 / 20
    assert stats["round_ms"] == 5000 / 20
    assert stats["first_token_ms"] == 1500
    assert stats["cached_share"] == 0.25
    assert summarize([Timing(0, 1, 1, 10, 0, 1, 0)])["round_ms"] is None
