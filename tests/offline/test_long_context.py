"""Long prompts, with YaRN and with sliding windows, and the memory of the largest round."""

import functools
import gc
from types import SimpleNamespace

import pytest
import torch

from longstride.target_worker.memory_plan import GIB
from tests.support.engine_reference import prompt, run_lengths, script, skipping_first_branches
from tests.support.paths import SHAPES
from tests.support.rig import Rig, job
from tests.support.tiny_models import TINY_CONFIG, write_head, write_target

LONG, SHORTER, ANSWER, WINDOW = 32768, 1500, 16, 700
NARROW = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
YARN = {"rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 1024}
TARGETS = {
    "yarn": {"rope_scaling": YARN},
    "sliding": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 0},
}


@pytest.fixture(scope="module", params=TARGETS)
def write(request, tmp_path_factory):
    @functools.cache
    def write(layers, length):
        """A target, a prompt, and transformers' greedy answer with its log-probabilities."""
        folder, text = tmp_path_factory.mktemp("long"), prompt(0, length)
        settings = NARROW | TARGETS[request.param] | {"max_position_embeddings": 40960}
        model = write_target(
            folder, "qwen3", num_hidden_layers=layers, eos_token_id=None, **settings
        )
        for layer in model.model.layers:  # Flat attention would hide wrong positions.
            layer.self_attn.q_norm.weight.data *= 3
        model.save_pretrained(folder, max_shard_size="60KB")
        output = model.generate(
            torch.tensor([text]),
            max_new_tokens=ANSWER + 8,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            # In one piece, a window's mask would take gigabytes.
            prefill_chunk_size=1024 if request.param == "sliding" else None,
        )
        logprobs = torch.cat(output.logits).log_softmax(1).amax(1)
        answer = output.sequences[0, length:].tolist()
        return SimpleNamespace(folder=folder, prompt=text, answer=answer, logprobs=logprobs)

    return write


def serve(target, device, draft=None, **options):
    sizes = {"kv_tokens": len(target.prompt) + 256, "speculative_num_draft_tokens": 16}
    return Rig(target.folder, draft, device=device, dtype="float32", **sizes, **options)


def check(rig, target, **settings):
    (outcome,) = rig.run(job(target.prompt, ANSWER, logprobs=0, **settings))
    assert outcome.tokens == target.answer[:ANSWER]
    reported = torch.tensor([score.logprob for run in outcome.runs for score in run.scores])
    torch.testing.assert_close(reported, target.logprobs[:ANSWER], atol=2e-3, rtol=0)
    return outcome


def check_scripted(rig, target):
    """The drafter runs, and then its trees are replaced by ones with four right tokens."""
    oracle = SimpleNamespace(unending=lambda _, count: target.answer[:count])
    assert run_lengths(check(script(rig, oracle, skipping_first_branches), target)) == [5, 5, 5]


def test_a_32k_prompt_with_suffix_matching_and_then_with_trees(write, device):
    target = write(1, LONG)  # Each layer takes a CPU some seconds.
    rig = serve(target, device)
    assert check(rig, target, prediction=target.prompt[-8:] + target.answer).tokens_per_round > 7
    check_scripted(rig, target)  # from the prefix cache


@pytest.mark.parametrize("kind", ["dflash", "dspark", "eagle", "eagle3"])
def test_a_head_drafts_beyond_its_own_positions(write, device, tmp_path, kind):
    target = write(4, SHORTER)
    rig = serve(target, device, write_head(tmp_path, kind, shape=TINY_CONFIG | NARROW))
    check_scripted(rig, target)
    assert rig.proposer.num_faults == 0


def test_the_target_as_its_own_draft_is_always_right(write, device):
    target = write(4, SHORTER)
    chain = {"no_suffix": True, "speculative_eagle_topk": 1, "speculative_num_steps": 4}
    assert run_lengths(check(serve(target, device, target.folder, **chain), target)) == [5, 5, 5]


def fill_every_limit(rig, length):
    """Runs a full batch with every option that takes memory, while a long prompt is read."""
    costly = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 20}
    places = rig.replica.max_running_requests - 1
    crowd = [rig.submit(job(prompt(seed), 96, **costly)) for seed in range(places)]
    (long,) = rig.run(job(prompt(0, length), 200, prompt_logprobs=1, **costly))
    assert [len(outcome.tokens) for outcome in (*crowd, long)] == [96] * places + [200]
    assert max(run.drafted for run in long.runs) == rig.replica.max_nodes - 1


@pytest.mark.gpu
@pytest.mark.parametrize("draft", ["dflash", "eagle3"])
def test_the_largest_batch_tree_and_prompt_stay_within_the_budget(draft):
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    allowed = 40 * GIB
    if free < allowed:
        pytest.skip("needs 40 GiB of free GPU memory")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    rig = Rig(
        SHAPES / "qwen3-8b", SHAPES / f"qwen3-8b-{draft}", device="cuda", random_weights=True,
        gpu_memory_utilization=allowed / total, kv_tokens=None, max_running_requests=256,
        max_batch_tokens=4096, speculative_num_draft_tokens=256, simulate_accept_length=2,
    )  # fmt: skip
    fill_every_limit(rig, LONG)
    # The rest is for two CUDA contexts, which torch does not count.
    assert torch.cuda.max_memory_reserved() - before <= allowed - GIB
