"""Log-probabilities of output and prompts equal the reference model's."""

from tests.support.engine_reference import EOS, counted, grammar, prompt, right_for
from tests.support.rig import job
from tests.target_worker.sampling.cases import FOUR_TOKENS, RECORD, SAMPLED, run_and_check


def test_logprobs_are_from_the_raw_logits_whatever_else_is_set(make_rig, reference):
    run_and_check(
        make_rig(),
        reference,
        job(prompt(0), 13, logprobs=20),
        job(prompt(1), 13),
        job(prompt(2), 9, logprobs=0, top_k=2, presence_penalty=1, **SAMPLED, **FOUR_TOKENS),
        job(prompt(3), 30, logprobs=2, grammar=grammar(RECORD), stop_token_ids=[EOS]),
    )


def test_prompt_logprobs_in_chunks_beside_decoding_and_after_a_cached_prefix(make_rig, reference):
    rig = make_rig(max_batch_tokens=16, max_running_requests=3)
    rig.run(job(prompt(0, 50), 1))
    jobs = [job(prompt(0, length), 3, prompt_logprobs=3) for length in (50, 1, 2, 16, 17, 33)]
    reference.check(*rig.run(job(prompt(1), 30, logprobs=1), *jobs))


def test_prompt_logprobs_are_sent_once_across_a_preemption_in_prefill(tiny_rig, reference):
    sizes = {"kv_tokens": 96, "page_size": 1, "speculative_num_draft_tokens": 5}
    rig, before = tiny_rig(tree=right_for(4), max_batch_tokens=8, **sizes), counted("retractions")
    first = rig.submit(job(prompt(0, 3), 60))
    scored = rig.submit(job(prompt(1, 60), 5, prompt_logprobs=2, logprobs=1))
    while counted("retractions") == before:
        assert rig.step()
    assert scored.runs and not scored.tokens
    rig.run()
    reference.check(first, scored)
