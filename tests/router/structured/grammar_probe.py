"""Builds a request's grammar as the router does, and follows text through its masks."""

import asyncio
import json
from functools import cache

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from longstride.hub import locate
from longstride.router.formats.base import ReplyLayout
from longstride.router.formats.hermes import Hermes
from longstride.router.structured.grammars import build_grammar
from longstride.router.structured.validation import PARSER_LIMITS
from longstride.v1.inference_pb2 import GenerateRequest, Tool

MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
EOS = 2
HERMES = Hermes()


@cache
def tokenizers(markers):
    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct", None)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(list(markers))
    return backend, LLTokenizer(backend.to_str(), eos_token=EOS)


class Probe:
    """The grammar of a request with `fields`, for a model whose `markers` are added tokens."""

    def __init__(
        self,
        tool_format=HERMES,
        reasoning=None,
        starts_in_reasoning=False,
        markers=MARKERS,
        **fields,
    ):
        self.backend, ll_tokenizer = tokenizers(markers)
        added = {token.content: id for id, token in self.backend.get_added_tokens_decoder().items()}
        request = GenerateRequest(**fields)
        layout = ReplyLayout(reasoning, starts_in_reasoning, tool_format if request.tools else None)
        grammar = asyncio.run(build_grammar(request, layout, added, b""))
        self.start_token = grammar.start_token
        self.matcher = LLMatcher(ll_tokenizer, grammar.text, log_level=0, limits=PARSER_LIMITS)

    def allows(self, text):
        """Return whether the model may write `text`, in its usual tokens, and stop."""
        matcher, ids = self.matcher.deep_copy(), [*self.backend.encode(text).ids, EOS]
        for token in ids[ids.index(self.start_token) + 1 :] if self.start_token else ids:
            mask = matcher.compute_bitmask()
            assert not matcher.is_error(), matcher.get_error()
            if not mask[token // 8] >> token % 8 & 1:
                return False
            matcher.consume_token(token)
        return True

    def check(self, allowed, refused=(), write=str):
        """Assert which values the grammar allows, once `write` has turned each into text."""
        assert [each for each in [*allowed, *refused] if self.allows(write(each))] == list(allowed)


def as_json(value):
    """Take a string as JSON already, so that a test can choose its digits and duplicate keys."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def tool(schema, strict=False, name="f"):
    return Tool(name=name, parameters=as_json(schema), strict=strict)


def call(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {as_json(arguments)}}}\n</tool_call>'


def check_answer_schema(schema, allowed, refused=()):
    Probe(json_schema=as_json(schema)).check(allowed, refused, as_json)


def check_tool_schema(schema, allowed, refused=(), strict=False):
    Probe(tools=[tool(schema, strict)], parallel_tool_calls=False).check(allowed, refused, call)


def object_schema(properties, **keywords):
    return {"type": "object", "properties": properties, **keywords}
