"""Tokens become text up to a stop string, in linear time."""

import random
import tracemalloc

import pytest

from longstride.router.formats.base import ReplyLayout
from longstride.router.formats.hermes import Hermes
from longstride.router.formats.parser import ReplyParser
from longstride.router.text.detokenizer import Detokenizer
from longstride.v1.inference_pb2 import GenerateRequest, GenerateResponse, Tool
from longstride.v1.job_pb2 import Job
from tests.router.text.chat_models import vocabulary

TOOLS = {"f": Tool(name="f")}
MAY_REASON = ReplyLayout(Hermes.reasoning, False, Hermes(), TOOLS)
IN_REASONING = ReplyLayout(Hermes.reasoning, True, Hermes(), TOOLS)
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'


class Reader:
    """A detokenizer and a parser, as an output joins them."""

    def __init__(self, kind, layout, stop=(), chat=True):
        request = GenerateRequest(stop=stop, messages=[{"role": "user"}] * chat)
        self.detokenizer = Detokenizer(request, Job(), layout, vocabulary(kind))
        self.parser = ReplyParser(layout)

    def add(self, ids, final=False):
        text, _ = self.detokenizer.add(ids)
        final = final or bool(self.detokenizer.stop_string)
        text += self.detokenizer.finish() if final else ""
        self.parser.parse(text, final, response := GenerateResponse())
        return response

    def read(self, ids, size):
        responses = []
        for start in range(0, len(ids), size):
            responses.append(self.add(ids[start : start + size], start + size >= len(ids)))
            if self.detokenizer.stop_string:
                break
        reasoning = "".join(response.reasoning_content for response in responses)
        return reasoning, "".join(response.text for response in responses), self.parser.num_calls


def encode(kind, text):
    return vocabulary(kind).backend.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("kind", ["smollm3", "metaspace"])
@pytest.mark.parametrize(
    ("layout", "stop", "output", "expected"),
    [
        (MAY_REASON, "END", "<think>A END B</think>C END D", ("A END B", "C ", 0)),
        (MAY_REASON, "\n", "<think>\nA\nB\n</think>\n\nC\nD", ("A\nB", "C", 0)),
        (MAY_REASON, "<", "<think>A</think>B<C", ("A", "B", 0)),
        (MAY_REASON, "<th", "<thin air", ("", "", 0)),
        (MAY_REASON, "END", "A END", ("", "A ", 0)),
        (IN_REASONING, "END", "A END B", ("A END B", "", 0)),
        (IN_REASONING, ">B", "A</think>B", ("A", "B", 0)),
        (IN_REASONING, "END", '<tool_call>{"END</think>B END', ('<tool_call>{"END', "B ", 0)),
        (IN_REASONING, "END", f"END{CALL}B END{CALL}", ("END", "B ", 1)),
    ],
)
def test_stop_strings_apply_to_the_answer(kind, layout, stop, output, expected):
    ids = encode(kind, output)
    for size in (1, 2, 3, len(ids)):
        assert Reader(kind, layout, [stop]).read(ids, size) == expected


def test_random_tokens_give_the_tokenizers_text():
    backend, generator = vocabulary("smollm3").backend, random.Random(0)
    for _ in range(200):
        ids = [generator.randrange(generator.choice([256, 128_000])) for _ in range(20)]
        assert Reader("smollm3", ReplyLayout()).read(ids, 3)[1] == backend.decode(ids)


def test_only_a_chat_reply_drops_sentencepieces_first_space():
    ids = encode("metaspace", "Hi Hi 🏔")
    texts = [
        Reader("metaspace", ReplyLayout(), chat=chat).read(ids, 1)[1] for chat in (True, False)
    ]
    assert texts == ["Hi Hi 🏔", " Hi Hi 🏔"]


def test_replacement_characters_stream_as_they_come():
    reader, ids = Reader("smollm3", ReplyLayout()), encode("smollm3", "\ufffd")
    assert [reader.add(ids).text for _ in range(4000)] == ["\ufffd"] * 4000


@pytest.mark.parametrize("stop", [[], ["\n" * 255 + "!"]], ids=["no stop", "stop"])
@pytest.mark.parametrize(
    ("start", "unit"),
    [
        ("<think>A", "\n"),
        ("", " "),
        ("A", "\n"),
        ("<tool_call>", " "),
        ('<think><tool_call>{"name": "', "a"),
        ('<tool_call>{"arguments": {"a": [', "1,"),
        (CALL.removesuffix("</tool_call>"), " "),
    ],
)
def test_held_text_is_not_copied_for_each_token(start, unit, stop):
    reader, ids = Reader("smollm3", MAY_REASON, stop), encode("smollm3", unit)
    reader.add(encode("smollm3", start + unit * 40_000))
    peaks = []
    tracemalloc.start()
    for _ in range(5):  # A list may have to grow in one of them.
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        reader.add(ids)
        peaks.append(tracemalloc.get_traced_memory()[1] - before)
    tracemalloc.stop()
    assert min(peaks) < 10_000


def test_held_newlines_are_not_lost():
    ids = encode("smollm3", "A") + encode("smollm3", "\n") * 40_000 + encode("smollm3", "B")
    assert Reader("smollm3", IN_REASONING).read(ids, 4)[0] == "A" + "\n" * 40_000 + "B"
