"""Two and three ranks against one. Rank 0 is this process, and the others are real."""

import functools
from contextlib import ExitStack

import psutil
import pytest
import torch

from longstride.errors import SetupError
from longstride.target_worker.engine import TargetEngine
from longstride.target_worker.parallel.launcher import RankLauncher
from longstride.target_worker.weights import TargetWeights
from longstride.v1.worker_pb2 import WeightStep
from tests.support import rig as rig_module
from tests.support.engine_reference import Reference, grammar, prompt, run_lengths, script
from tests.support.fp8_models import MOE, write_fp8
from tests.support.hybrid_models import write_hybrid
from tests.support.rig import Rig, job
from tests.support.tiny_models import TINY_CONFIG, write_head, write_target, write_tokenizer
from tests.support.weight_steps import streamed, update

# So wide that even a random head is sometimes accepted, in a pattern that depends on its inputs.
TREES = {"no_suffix": True, "speculative_num_draft_tokens": 32, "speculative_eagle_topk": 16}
TREES |= {"speculative_num_steps": 2, "max_batch_tokens": 64}


@pytest.fixture
def split_rig(monkeypatch):
    """Makes a Rig with `tp` ranks."""
    lost = []

    def engine(config):
        launcher = (
            stack.enter_context(RankLauncher(config, lost.append).running())
            if config.tp > 1
            else None
        )
        return TargetEngine(config, launcher)

    monkeypatch.setattr(rig_module, "TargetEngine", engine)
    before = psutil.Process().children()
    with ExitStack() as stack:
        yield functools.partial(Rig, **TREES)
    assert not lost and psutil.Process().children() == before


def listeners():
    processes = [psutil.Process(), *psutil.Process().children()]
    sockets = [each for process in processes for each in process.net_connections()]
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


def assert_alike(split, alone, seed=0):
    """The same fingerprint, and the same runs with the same scores, of which some are long."""
    assert split.replica.weights_fingerprint == alone.replica.weights_fingerprint
    jobs = [job(prompt(seed, 70), 20, logprobs=0), job(prompt(seed + 1), 20, temperature=1)]
    ours, theirs = split.run(*jobs), alone.run(*jobs)
    assert [each.tokens for each in ours] == [each.tokens for each in theirs]
    assert [run_lengths(each) for each in ours] == [run_lengths(each) for each in theirs]
    assert max(each.tokens_per_round for each in ours) > 1
    scores = [[s.logprob for run in each[0].runs for s in run.scores] for each in (ours, theirs)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    return ours


def test_two_ranks_serve_every_kind_of_request_and_take_updates(split_rig, tmp_path):
    biases = {"attention_bias": True, "mlp_bias": True}
    reference = Reference(write_target(tmp_path / "old", **biases))
    write_target(tmp_path / "new", seed=2, **biases)
    write_tokenizer(tmp_path / "old")
    draft = write_head(tmp_path / "draft", "dflash")
    left_by_other_tests = listeners()
    split = split_rig(tmp_path / "old", draft, tp=2)
    assert_alike(split, split_rig(tmp_path / "old", draft))
    assert {address.ip for address in listeners() - left_by_other_tests} == {"127.0.0.1"}

    script(split, reference, lambda truth: [(t, depth) for depth, t in enumerate(truth[:2])])
    outcomes = split.run(
        job(prompt(0, 70), 13),
        job(prompt(2), 13, temperature=1, seed=3, top_k=6, top_p=0.9),
        job(prompt(3), 13, repetition_penalty=1.4, logit_bias={40: 1}, prompt_logprobs=1),
        job(prompt(4), 13, grammar=grammar(r"[a-z]{20}"), logprobs=2),
    )
    reference.check(*outcomes)
    assert outcomes[0].request.num_cached_tokens == 64
    assert all(run_lengths(each) == [3] * 4 for each in outcomes)
    script(split, reference, [(5, 0), (10**6, 1)])  # Every rank must drop a bad tree.
    reference.check(*split.run(job(prompt(5), 4)))

    name, before = "layers.0.self_attn.o_proj.weight", split.replica.weights_fingerprint
    weights = TargetWeights(split.target)
    assert "[32, 32] is needed" in update(weights, *streamed({name: torch.zeros(32, 16)}))
    assert split.replica.weights_fingerprint == before
    split.tamper = lambda round: None
    assert not update(weights, WeightStep(folder=str(tmp_path / "new")))
    assert_alike(split, split_rig(tmp_path / "new", draft), seed=6)


def test_three_ranks_share_two_kv_heads_and_split_fp8_experts(split_rig, tmp_path):
    sizes = MOE | {"moe_intermediate_size": 112, "intermediate_size": 96, "head_dim": 32}
    write_fp8(tmp_path / "target", "qwen", "qwen3_moe", mlp_only_layers=[1], **sizes)
    draft = write_head(tmp_path / "draft", "eagle3")
    split, alone = (split_rig(tmp_path / "target", draft, tp=tp) for tp in (3, 1))
    assert_alike(split, alone)

    before, generator = split.replica.weights_fingerprint, torch.Generator().manual_seed(0)
    stacks = {"gate_up_proj": (6, 224, 32), "down_proj": (6, 32, 112)}
    tensors = {
        f"layers.0.mlp.experts.{name}": torch.randn(size, generator=generator) / 4
        for name, size in stacks.items()
    }
    for rig in split, alone:
        assert not update(TargetWeights(rig.target), *streamed(tensors))
    assert split.replica.weights_fingerprint != before
    assert_alike(split, alone, seed=2)


def test_two_ranks_split_three_kv_heads_and_round_to_fp8_as_one_does(split_rig, tmp_path):
    sizes = TINY_CONFIG | {"num_attention_heads": 6, "num_key_value_heads": 3}
    for name, noise in ("target", 0), ("draft", 0.002):
        write_target(tmp_path / name, "qwen2", noise=noise, tie_word_embeddings=True, **sizes)
    options = {"quantization": "fp8", "speculative_num_steps": 4, "speculative_eagle_topk": 4}
    split, alone = (
        split_rig(tmp_path / "target", tmp_path / "draft", tp=tp, **options) for tp in (2, 1)
    )
    assert min(each.tokens_per_round for each in assert_alike(split, alone)) > 2


@pytest.mark.parametrize(("family", "fp8"), [("qwen3_5", False), ("qwen3_next", True)])
def test_two_ranks_split_three_deltanet_key_heads_and_take_updates(
    split_rig, tmp_path, family, fp8
):
    sizes = {"linear_num_key_heads": 3, "num_hidden_layers": 3, "full_attention_interval": 3}
    for name, seed in ("old", 0), ("new", 2):
        write_hybrid(tmp_path / name, family, seed, fp8=fp8, **sizes)
    shape = TINY_CONFIG | {"num_hidden_layers": 3}
    draft = write_head(tmp_path / "draft", "dflash", shape=shape)
    split = split_rig(tmp_path / "old", draft, tp=2)
    alone = split_rig(tmp_path / "old", draft)
    assert_alike(split, alone)
    assert assert_alike(split, alone)[0].request.num_cached_tokens == 48  # from a snapshot
    assert not update(TargetWeights(split.target), WeightStep(folder=str(tmp_path / "new")))
    assert_alike(split, split_rig(tmp_path / "new", draft), seed=2)


def test_an_engine_without_its_other_ranks_is_refused(tmp_path):
    with pytest.raises(SetupError, match="--tp is only for serving"):
        Rig(tmp_path, tp=2)
