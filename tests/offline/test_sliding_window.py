"""Where every layer has a window, pages behind it are freed, and no token changes."""

import pytest

from tests.support.engine_reference import counted, prompt
from tests.support.rig import Rig, job
from tests.support.tiny_models import greedy, write_head, write_target

WINDOW, LENGTH = 8, 220
SLIDING = {"layer_types": ["sliding_attention"] * 2, "sliding_window": WINDOW}


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """Its folder, three prompts, and transformers' answers to them."""
    folder = tmp_path_factory.mktemp("mistral")
    model = write_target(folder, "mistral", sliding_window=WINDOW)
    prompts = [prompt(seed) for seed in range(3)]
    return folder, prompts, [greedy(model, each, LENGTH) for each in prompts]


@pytest.mark.parametrize("drafter", ["itself", "sliding dflash", "full dflash"])
def test_long_requests_share_a_pool_that_could_not_hold_them(mistral, tmp_path, device, drafter):
    folder, prompts, answers = mistral
    settings = SLIDING if drafter == "sliding dflash" else {}
    draft = folder if drafter == "itself" else write_head(tmp_path, "dflash", **settings)
    sizes = {"kv_tokens": 480, "page_size": 4, "speculative_num_draft_tokens": 4}
    rig = Rig(folder, draft, device=device, dtype="float32", no_suffix=True, **sizes)
    retractions = counted("retractions")
    outcomes = rig.run(*(job(each, LENGTH) for each in prompts))
    assert [outcome.tokens for outcome in outcomes] == answers
    assert (counted("retractions") > retractions) == (drafter == "full dflash")

    # The next turn finds the last pages of this one, whatever became of the first.
    (turn,) = rig.run(job(prompts[2] + answers[2][:-20], 20))
    assert turn.tokens == answers[2][-20:] and turn.request.num_cached_tokens > 150
    if drafter == "itself":
        assert min(each.tokens_per_round for each in [*outcomes, turn]) > 2
