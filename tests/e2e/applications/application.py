"""A real server as an application sees it, through the `openai` package."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

import longstride

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 512


class Application:
    """Sends each request twice, streamed with speculation and whole without, and compares."""

    def __init__(self, server, client):
        self.server, self.openai = server, client

    def chat(self, messages, extra=None, **options):
        """Return the speculative chat reply, after asserting that it equals the plain one."""
        create = self.openai.chat.completions.create
        drafted, plain = _send_both_ways(create, _join_chat, extra, messages=messages, **options)
        assert list(map(_content, drafted.choices)) == list(map(_content, plain.choices))
        return drafted

    def complete(self, prompt, extra=None, **options):
        """Return the speculative completion, after asserting that it equals the plain one."""
        create = self.openai.completions.create
        drafted, plain = _send_both_ways(create, _join_text, extra, prompt=prompt, **options)
        for with_drafts, without_drafts in zip(drafted.choices, plain.choices, strict=True):
            assert (with_drafts.text, with_drafts.finish_reason) == (
                without_drafts.text,
                without_drafts.finish_reason,
            )
        return drafted


@contextmanager
def serving(model, **settings):
    # With a fixed tree, the tokens in a round do not depend on how busy the machine is.
    fixed = {"device": "cpu", "speculative_num_draft_tokens": 8, "served_model_name": "smol"}
    sizes = {"max_model_len": CONTEXT, "kv_tokens": 8192}
    with longstride.launch(model, **fixed, **sizes, **settings) as server:
        url = f"http://{server.http_address}/v1"
        with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
            yield Application(server, client)


def user(text):
    return [{"role": "user", "content": text}]


def concurrently(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def tokens_per_round(reply):
    return reply.usage.completion_tokens / (1 + reply.usage.speculation["rounds"])


def _send_both_ways(create, join, extra, **options):
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    drafted, plain = concurrently(
        lambda: join(list(create(model="smol", extra_body=extra, **streamed, **options))),
        lambda: create(model="smol", extra_body={**(extra or {}), "speculation": False}, **options),
    )
    assert plain.usage.speculation["drafted"] == 0
    for name in ("prompt_tokens", "completion_tokens", "total_tokens", "completion_tokens_details"):
        assert getattr(drafted.usage, name) == getattr(plain.usage, name)
    # Whichever ran second may have hit the first in the prefix cache, so report the first's hits.
    first = min(drafted, plain, key=lambda reply: reply.usage.prompt_tokens_details.cached_tokens)
    drafted.usage.prompt_tokens_details = first.usage.prompt_tokens_details
    return drafted, plain


def _join_chat(chunks):
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def _join_text(chunks):
    choices = {}
    for part in (part for chunk in chunks for part in chunk.choices):
        if (choice := choices.setdefault(part.index, part)) is not part:
            choice.text += part.text
            choice.finish_reason = part.finish_reason
            for name, values in part.logprobs or ():
                getattr(choice.logprobs, name).extend(values)
    return chunks[-1].model_copy(update={"choices": [choices[i] for i in sorted(choices)]})


def _content(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", None)
    return message.content or "", reasoning, calls, choice.finish_reason
