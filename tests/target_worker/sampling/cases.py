"""Settings and checks that the sampling tests share."""

from tests.support.engine_reference import run_lengths

SAMPLED = {"temperature": 1, "seed": 3}
# Four tokens to choose from, so that each one recurs within a tree.
FOUR_TOKENS = {"logit_bias": dict.fromkeys([10, 11, 12, 13], 50)}
RECORD = r'\["name", "[a-z]{3,8}", "age", [0-9]{2}\]'  # a regular expression with fixed text


def run_and_check(rig, reference, *jobs):
    """Run the jobs. Check their tokens, and that no correct draft was rejected."""
    outcomes = rig.run(*jobs)
    reference.check(*outcomes)
    for outcome in outcomes:
        assert set(run_lengths(outcome)[:-1]) <= {5 if rig.proposer else 1}
    return outcomes
