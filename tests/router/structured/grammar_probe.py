"""Builds a request's grammar as the router does, and follows text through its masks."""

import asyncio
import json
from functools import cache
from types import SimpleNamespace

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from longstride.hub import locate
from longstride.router.structured.grammars import build_grammar
from longstride.router.structured.trial import LIMITS
from longstride.router.text.chat import HERMES, Reply, Thinking
from longstride.v1.inference_pb2 import GenerateRequest, Tool

MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
EOS = 2


@cache
def tokenizers(markers):
    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct", None)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(list(markers))
    return backend, LLTokenizer(backend.to_str(), eos_token=EOS)


class Probe:
    def __init__(self, form=HERMES, thinking=Thinking.NEVER, markers=MARKERS, **fields):
        self.backend, guidance = tokenizers(markers)
        added = {token.content: id for id, token in self.backend.get_added_tokens_decoder().items()}
        request = GenerateRequest(**fields)
        reply = Reply(thinking, form if request.tools else None)
        building = build_grammar(request, reply, SimpleNamespace(added_ids=added), b"")
        self.grammar, self.start = asyncio.run(building)
        self.matcher = LLMatcher(guidance, self.grammar, log_level=0, limits=LIMITS)

    def allows(self, text):
        """Whether the model may write `text`, in its usual tokens, and stop."""
        matcher, ids = self.matcher.deep_copy(), [*self.backend.encode(text).ids, EOS]
        for token in ids[ids.index(self.start) + 1 :] if self.start else ids:
            mask = matcher.compute_bitmask()
            assert not matcher.is_error(), matcher.get_error()
            if not mask[token // 8] >> token % 8 & 1:
                return False
            matcher.consume_token(token)
        return True

    def check(self, allowed, refused=(), write=str):
        assert [each for each in [*allowed, *refused] if self.allows(write(each))] == list(allowed)


def as_json(value):
    """A string is JSON already, so that a test can choose its digits and its duplicate keys."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def tool(schema, strict=False, name="f"):
    return Tool(name=name, parameters=as_json(schema), strict=strict)


def call(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {as_json(arguments)}}}\n</tool_call>'


def check_format(schema, allowed, refused=()):
    Probe(json_schema=as_json(schema)).check(allowed, refused, as_json)


def check_tool(schema, allowed, refused=(), strict=False):
    Probe(tools=[tool(schema, strict)], parallel_tool_calls=False).check(allowed, refused, call)


def record(properties, **keywords):
    return {"type": "object", "properties": properties, **keywords}
