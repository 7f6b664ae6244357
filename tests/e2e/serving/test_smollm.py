"""Real weights through the four services on a CPU, compared with transformers."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import longstride
from tests.support.serving_probes import SMOL, at_once, chat_prompt, tokens_per_round


def test_a_chat_equals_transformers(capfd):
    question, count = "Why is the sky blue?", 20
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    prompt = chat_prompt(tokenizer, question)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    expected = expected[0, len(prompt) :].tolist()

    messages = [{"role": "user", "content": question}]
    sampled = {"temperature": 0.8, "seed": 4, "max_tokens": count}
    # A model that drafts for itself gains nothing, so only a fixed tree size keeps it drafting.
    settings = {"device": "cpu", "kv_tokens": 512, "speculative_num_draft_tokens": 8}
    with longstride.launch(SMOL, draft=SMOL, **settings) as client:
        greedy = client.generate(messages, temperature=0, max_tokens=count)
        drafted, plain = at_once(
            client, [(messages, sampled | {"speculation": on}) for on in (True, False)]
        )

    assert (greedy.token_ids, greedy.text) == (expected, tokenizer.decode(expected))
    assert drafted.token_ids == plain.token_ids != expected
    assert drafted.usage.cached_tokens == (len(prompt) - 1) // 16 * 16
    assert min(tokens_per_round(greedy), tokens_per_round(drafted)) > 2
    assert "Traceback" not in capfd.readouterr().err
