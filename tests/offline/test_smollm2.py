"""Real weights in float32."""

import json

import pytest
import torch
from llguidance import LLMatcher
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.rig import Rig, job
from tests.support.tiny_models import TINY_CONFIG, write_head

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The capital of France is", "red green blue pink red green blue pink red"]
COUNT = 10


@pytest.fixture(scope="module")
def smol():
    """The model's shape, and its greedy answer to each prompt."""
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    answers = []
    for prompt in AutoTokenizer.from_pretrained(SMOL)(TEXTS).input_ids:
        settings = {"max_new_tokens": COUNT, "do_sample": False, "eos_token_id": None}
        tokens = model.generate(torch.tensor([prompt]), **settings)[0].tolist()
        answers.append((prompt, tokens[len(prompt) :]))
    return {name: getattr(model.config, name) for name in TINY_CONFIG}, answers


@pytest.mark.parametrize("kind", ["suffix", "dflash", "dspark", "eagle", "eagle3", "standalone"])
def test_greedy_output_equals_transformers(smol, kind, tmp_path):
    shape, answers = smol
    draft = {"suffix": None, "standalone": SMOL}.get(kind, tmp_path)
    if draft is tmp_path:
        write_head(tmp_path, kind, shape=shape)
    options = {"speculative_num_draft_tokens": 5, "speculative_num_steps": 2, "max_model_len": 64}
    rig = Rig(SMOL, draft, no_suffix=kind == "standalone", kv_tokens=128, **options)
    novel, repetitive = rig.run(*(job(prompt, COUNT) for prompt, _ in answers))
    assert [novel.tokens, repetitive.tokens] == [tokens for _, tokens in answers]
    assert repetitive.tokens_per_round > 2
    if kind != "suffix":
        assert novel.runs[1].drafted == 4
    if kind == "standalone":
        assert novel.tokens_per_round > 2


def test_a_schema_over_tokens_of_many_characters():
    fields = {"city": {"type": "string", "maxLength": 12}, "coastal": {"type": "boolean"}}
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
    grammar = LLMatcher.grammar_from_json_schema(
        schema | {"type": "object"}, overrides={"whitespace_pattern": " ?"}
    )
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    prompt = tokenizer('{"city": "Oslo", "coastal": true}\n' * 2).input_ids
    settings = {"grammar": grammar, "stop_token_ids": [tokenizer.eos_token_id]}
    rig = Rig(SMOL, kv_tokens=256, max_model_len=128)
    drafted, plain = rig.run(*(job(prompt, 30, speculation=on, **settings) for on in (True, False)))
    assert drafted.tokens == plain.tokens
    assert json.loads(tokenizer.decode(plain.tokens[:-1])).keys() == fields.keys()
    assert drafted.tokens_per_round > 1.5
