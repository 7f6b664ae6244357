"""SGLang's command lines, from the parser to the drafter."""

import logging

import pytest
import torch

from longstride.cli.main import build_parser
from longstride.cli.options import given_settings
from longstride.config import Config, command_line
from longstride.errors import SetupError
from tests.support.lattice_probe import PROMPT, record
from tests.support.rig import Rig
from tests.support.tiny_models import greedy, write_head, write_target

COMMON = (
    "--context-length 256 --mem-fraction-static 0.7 --chunked-prefill-size 64 --tp-size 1 "
    "--max-total-tokens 512 --max-running-requests 4 --cuda-graph-max-bs 2 --trust-remote-code "
    "--attention-backend fa3 --speculative-draft-model-revision main"
)


def parse(*words):
    return given_settings(build_parser().parse_args(["serve", *words]))


def flags(algorithm, steps=None, topk=None, nodes=None):
    values = {"algorithm": algorithm, "num-steps": steps, "eagle-topk": topk}
    values["num-draft-tokens"] = nodes
    return [f"--speculative-{key}={value}" for key, value in values.items() if value]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind in ("dflash", "eagle", "eagle3"):
        write_head(folder / kind, kind)
    write_target(folder / "standalone", noise=0.01)
    return folder, greedy(write_target(folder / "target"), PROMPT, 10)


def start(models, kind, words):
    folder = models[0]
    draft = ["--speculative-draft-model-path", str(folder / kind)] if kind else []
    settings = parse("--model-path", str(folder / "target"), *draft, *words)
    config = Config(**settings)
    assert Config(**parse(*command_line(config))) == config
    return Rig(**settings)


@pytest.mark.parametrize(
    ("kind", "words", "depth", "frontier", "nodes"),
    [
        ("eagle", flags("EAGLE", 3, 4, 16), 3, 4, 16),
        ("eagle3", flags("Eagle3", 5, 8, 32), 5, 8, 32),
        ("eagle3", flags("EAGLE3", 3, 1, 16), 3, 1, 4),
        ("standalone", flags("STANDALONE", 4, 2, 7), 4, 2, 7),
        ("dflash", flags("DFLASH", 1, 1, 6), 5, 1, 6),
        ("dflash", [*flags("dflash"), "--speculative-dflash-block-size=4"], 3, 1, 4),
    ],
)
def test_a_typical_command_line(models, caplog, kind, words, depth, frontier, nodes):
    caplog.set_level(logging.INFO, "longstride")
    rig = start(models, kind, [*words, *COMMON.split()])
    replica, limits = rig.replica, rig.proposer.drafter.runner.limits
    assert (limits.depth, limits.frontier, replica.max_nodes) == (depth, frontier, nodes)
    assert (replica.max_model_len, replica.max_batch_tokens, replica.pages) == (256, 64, 32)
    assert rig.config.gpu_memory_utilization == 0.7
    outcome, _ = record(rig, PROMPT, 10)
    assert outcome.tokens == models[1]
    assert max(run.drafted for run in outcome.runs) == nodes - 1
    assert caplog.text.count("omitting them is usually faster") == 1


def test_ngram_is_suffix_matching_alone(models, caplog):
    caplog.set_level(logging.INFO, "longstride")
    proposer = start(models, None, flags("NGRAM")).proposer
    assert proposer.suffix and not proposer.drafter
    assert "usually faster" not in caplog.text


def test_only_eagle_uses_a_token_map(models, caplog, tmp_path):
    torch.save(torch.arange(5, 9), tmp_path / "hot.pt")
    words = [f"--speculative-token-map={tmp_path / 'hot.pt'}"]
    assert start(models, "eagle", words).proposer.drafter.token_map.tolist() == [5, 6, 7, 8]
    assert "ignored" not in caplog.text
    assert len(start(models, "eagle3", words).proposer.drafter.token_map) == 40
    assert "--speculative-token-map is ignored" in caplog.text


@pytest.mark.parametrize(
    ("kind", "words", "cause"),
    [
        ("eagle", flags("NEXTN"), "drafter .* has no MTP head"),
        (None, flags("EAGLE"), "model .* has no MTP head"),
        ("eagle", flags("MEDUSA"), "must be one of .* not 'medusa'"),
        (None, ['--speculative-config={"method": "deepseek_mtp"}'], "not 'deepseek_mtp'"),
        (None, ['--speculative-config={"metod": "mtp"}'], "key 'metod'; did you mean method"),
        (None, ['--speculative-config={"num_speculative_tokens": "x"}'], "must be an integer"),
        (None, ['--speculative-config={"model": 3}'], "must be a string"),
        (None, ["--speculative-config={method: mtp}"], "not valid JSON"),
        ("eagle3", flags("EAGLE"), "is EAGLE, but drafter .* is EAGLE3"),
        (None, flags("DFLASH"), "needs --speculative-draft-model-path"),
        ("eagle", flags("NGRAM"), "suffix matching alone"),
        ("eagle", ["--speculative-dflash-block-size=8"], "is for DFLASH, DFLASH2, DSPARK"),
    ],
)
def test_flags_that_disagree(models, kind, words, cause):
    with pytest.raises(SetupError, match=cause):
        start(models, kind, words)
