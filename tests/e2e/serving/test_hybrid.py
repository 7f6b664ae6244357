"""A hybrid model through the four services: an agent's turns, and the loss of its state."""

import json

import openai
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import longstride
from tests.router.text.chat_models import template_folder, tool, turn
from tests.support.engine_reference import prompt
from tests.support.hybrid_models import write_hybrid
from tests.support.serving_probes import (
    FLOAT32_NEAR_TIE,
    GREEDY,
    kill_in_mid_stream,
    metrics,
    shortfalls,
)
from tests.support.tiny_models import TINY_CONFIG, write_head

LINE = "All work and no play. " * 6
PARAMETERS = {
    "type": "object",
    "properties": {"text": {"const": LINE}, "copies": {"type": "integer", "enum": [2, 3]}},
    "required": ["text", "copies"],
    "additionalProperties": False,
}


def write_qwen_tokenizer(folder):
    """One token for each byte and each of Qwen's markers, with Qwen3.8's real template."""
    pieces = ["<|endoftext|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>"])
    tags = "think", "tool_call", "tool_response"
    backend.add_tokens([f"<{slash}{tag}>" for tag in tags for slash in ("", "/")])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.chat_template = (template_folder() / "qwen3_8.jinja").read_text()
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A client of a block-FP8 hybrid with a DFlash2 head, and the model in transformers."""
    folder = tmp_path_factory.mktemp("hybrid")
    sizes = {"vocab_size": 272, "max_position_embeddings": 4096}
    model = write_hybrid(folder / "target", fp8=True, mtp=True, **sizes)
    write_qwen_tokenizer(folder / "target")
    draft = write_head(folder / "dflash2", "dflash2", shape=TINY_CONFIG | sizes)
    settings = {"device": "cpu", "dtype": "float32", "kv_tokens": 8192}
    settings |= {"draft": str(draft), "speculative_num_draft_tokens": 16}
    with longstride.launch(folder / "target", **settings) as client:
        yield client, model


def test_an_agents_next_turn_hits_a_snapshot_inside_its_tool_call(served):
    client, _ = served
    messages = [turn("system", "You are a typist."), turn("user", f"Type this: {LINE}")]

    def take_turn():
        reply = api.chat.completions.create(
            model=client.model().name,
            messages=messages,
            tools=[tool(parameters=PARAMETERS, strict=True)],
            tool_choice="required",
            parallel_tool_calls=False,
            temperature=0,
            extra_body={"chat_template_kwargs": {"enable_thinking": False}},
        )
        (call,) = (message := reply.choices[0].message).tool_calls
        arguments = json.loads(call.function.arguments)
        assert arguments["text"] == LINE and arguments["copies"] in (2, 3)
        messages.append(message.model_dump(exclude_none=True))
        messages.append(turn("tool", "Done.", tool_call_id=call.id))
        return reply.usage

    with openai.OpenAI(base_url=f"http://{client.http_address}/v1", api_key="none") as api:
        first, second = take_turn(), take_turn()
    assert first.prompt_tokens_details.cached_tokens == 0
    assert first.prompt_tokens < second.prompt_tokens_details.cached_tokens < first.total_tokens
    assert second.speculation["accepted"] > 2 * second.speculation["rounds"]


def test_an_answer_goes_on_after_the_loss_of_its_state(served):
    client, model = served
    tokens = prompt(0, 50)
    reply = kill_in_mid_stream(client, "target-worker", tokens, max_tokens=60, **GREEDY)
    assert len(reply.token_ids) == 60 and metrics(client)["failovers_total"] == 1
    assert shortfalls(model, tokens, reply.token_ids).max() < FLOAT32_NEAR_TIE
