"""When the model's own MTP head drafts, by default and under SGLang's and vLLM's flags."""

import json
import shlex
import shutil

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file

from longstride import hub
from longstride.config import Config, command_line
from longstride.drafters.registry import open_drafter, target_config
from longstride.errors import SetupError
from longstride.target_worker import engine
from longstride.weights.files import open_tensors
from tests.drafters.test_sglang_flags import parse
from tests.support.hybrid_models import hybrid_config, write_hybrid
from tests.support.lattice_probe import PROMPT
from tests.support.mtp_models import head_tensors, replace_head
from tests.support.rig import Rig, job
from tests.support.tiny_models import write_head

SIZES = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_hybrid(folder / "base", mtp=True)
    write_hybrid(folder / "tuned", seed=1, mtp_num_hidden_layers=1)
    write_head(folder / "eagle3", "eagle3")
    shutil.copytree(folder / "base", folder / "head")
    save_file(head_tensors(folder / "base"), folder / "head/model.safetensors")
    return folder


def drafter_of(line):
    config = Config(**parse(*shlex.split(line)))
    assert Config(**parse(*command_line(config))) == config
    return open_drafter(config, target_config(config))


def vllm(method):
    return f"--speculative-config '{json.dumps({'method': method, 'num_speculative_tokens': 3})}'"


@pytest.mark.parametrize(
    ("line", "method"),
    [
        ("base", "mtp"),
        ("base --no-suffix", "mtp"),
        ("base --draft= --draft-revision=main", "mtp"),
        ("base --draft eagle3", "eagle3"),
        ("base --speculation off", None),
        ("base --speculative-algorithm NGRAM", None),
        ("tuned", None),
        ("tuned --random-weights", "mtp"),
        ("tuned --draft head", "mtp"),
        ("tuned --draft base --speculative-algorithm NEXTN", "mtp"),
        ("tuned --draft base --speculative-algorithm EAGLE", "mtp"),
    ],
)
def test_which_drafter_a_command_line_gets(models, monkeypatch, caplog, line, method):
    monkeypatch.chdir(models)
    drafter = drafter_of(line)
    assert (drafter and drafter.method) == method
    assert ("its tensors are gone" in caplog.text) == (line == "tuned")


@pytest.mark.parametrize(
    "flags",
    [
        f"--speculative-algorithm NEXTN {SIZES}",
        f"--speculative-algorithm EAGLE {SIZES}",
        f"--speculative-algorithm EAGLE --speculative-draft-model-path base {SIZES}",
        *map(vllm, ["mtp", "qwen3_5_mtp", "qwen3_next_mtp"]),
    ],
)
def test_the_peers_command_lines_draft_a_chain_with_the_models_own_head(models, monkeypatch, flags):
    monkeypatch.chdir(models)
    drafter = drafter_of(f"base {flags}")
    limits, config = drafter.limits(on_gpu=True), drafter.config
    assert (drafter.method, config.draft) == ("mtp", None)
    assert (limits.depth, limits.frontier, config.speculative_num_draft_tokens) == (3, 1, 4)


def test_random_weights_have_no_head_unless_the_config_or_a_flag_names_one(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(hybrid_config("qwen3_next")))
    assert not drafter_of(f"{tmp_path} --random-weights")
    assert drafter_of(f"{tmp_path} --random-weights --speculative-algorithm NEXTN").method == "mtp"


@pytest.mark.parametrize(
    ("settings", "lost", "cause"),
    [
        ({"mtp_num_hidden_layers": 2}, None, "has 2 MTP layers"),
        ({"mtp_num_hidden_layers": "1"}, None, "invalid mtp_num_hidden_layers"),
        ({"mtp_use_dedicated_embeddings": True}, None, "sets mtp_use_dedicated_embeddings"),
        ({}, "mtp.fc.weight", "lacks tensors: mtp.fc.weight"),
    ],
)
def test_an_unusable_head_stops_only_a_start_that_asks_for_it(
    models, tmp_path, caplog, settings, lost, cause
):
    shutil.copytree(models / "base", tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(hybrid_config(**settings)))
    replace_head(tmp_path, {k: v for k, v in head_tensors(tmp_path).items() if k != lost})
    assert not drafter_of(str(tmp_path))
    assert cause in caplog.text
    with pytest.raises(SetupError, match=cause):
        drafter_of(f"{tmp_path} --speculative-algorithm NEXTN")


def test_another_familys_head_is_refused_by_name(models, tmp_path):
    save_file({"mtp.fc.weight": torch.ones(1)}, write_head(tmp_path, "eagle") / "model.safetensors")
    with pytest.raises(SetupError, match=r"is llama, but MTP \(NEXTN\) is supported only for"):
        drafter_of(f"{models / 'base'} --draft {tmp_path}")


def test_both_workers_go_without_a_head_that_does_not_fit(models, monkeypatch, caplog):
    plan_memory = engine.plan_memory

    def without_room(config, model, drafter, *rest):
        if drafter:
            raise SetupError("too little memory")
        return plan_memory(config, model, drafter, *rest)

    monkeypatch.setattr(engine, "plan_memory", without_room)
    rig = Rig(models / "base")
    assert not (rig.replica.drafter or rig.verifier.aux_layers or rig.proposer.drafter)
    assert "serving without MTP: too little memory" in caplog.text
    with pytest.raises(SetupError, match="too little memory"):
        Rig(models / "base", speculative_algorithm="mtp")


def test_no_suffix_without_a_head_decodes_plainly(models):
    (outcome,) = Rig(models / "tuned", no_suffix=True).run(job(PROMPT, 6))
    assert len(outcome.tokens) == 6 and not any(run.drafted for run in outcome.runs)


def test_only_the_heads_shards_are_downloaded_for_it(models, tmp_path, monkeypatch):
    remote, cache = shutil.copytree(models / "base", tmp_path / "remote"), tmp_path / "cache"
    tensors = load_file(remote / "model.safetensors")
    (remote / "model.safetensors").unlink()
    shards = {k: "mtp.safetensors" if "mtp." in k else "layers.safetensors" for k in tensors}
    for shard in set(shards.values()):
        save_file({k: v for k, v in tensors.items() if shards[k] == shard}, remote / shard)
    (remote / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    def download(name, allow_patterns, **_):
        cache.mkdir(exist_ok=True)
        files = [file.name for file in remote.iterdir()]
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            if not (cache / file).exists():
                shutil.copy(remote / file, cache)
        return cache

    monkeypatch.setattr(hub, "snapshot_download", download)
    assert drafter_of("owner/sharded-hybrid").method == "mtp"
    assert [file.name for file in cache.glob("*.safetensors")] == ["mtp.safetensors"]
    assert len(open_tensors("owner/sharded-hybrid", None)) == len(tensors)
