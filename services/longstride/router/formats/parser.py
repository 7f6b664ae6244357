"""Splits a reply into reasoning, text and tool calls while it streams.

The parser sends what it can decide on and holds the rest, so the result is the same however the
text is cut into pieces. transformers' ResponseParser is not used because it gives a call's name and
arguments only once the call has ended.
"""

from longstride.router.formats.base import ReasoningMarkers, ReplyFormat, ReplyLayout
from longstride.router.formats.stream import NEWLINES, WHITESPACE, Parsing, TextStream
from longstride.router.formats.writer import ReplyWriter
from longstride.v1.inference_pb2 import GenerateResponse


class ReplyParser:
    """Finds the markers of one reply, and leaves the inside of each call to the reply's format."""

    def __init__(self, layout: ReplyLayout) -> None:
        self.chars_before_answer = 0  # How much of the reply is known to precede the answer.
        self._tool_format = layout.tool_format
        self._unmarked_call_start = ""
        if layout.tool_format and not layout.has_grammar:
            self._unmarked_call_start = layout.tool_format.unmarked_call_start
        self._stream, self._writer = TextStream(), ReplyWriter(layout)
        self._parsing = self._parse_reply(layout.reasoning)

    @property
    def num_calls(self) -> int:
        return self._writer.num_calls

    @property
    def answer_started(self) -> bool:
        """Whether the answer's text or a tool call has begun."""
        return self._writer.answer_started

    def parse(self, text: str, final: bool, response: GenerateResponse) -> None:
        """Take the next piece of the reply, and write to `response` all that is now decided."""
        self._stream.feed(text, final)
        self._writer.response = response
        next(self._parsing, None)
        self._writer.flush(final)

    def _parse_reply(self, reasoning: ReasoningMarkers | None) -> Parsing[None]:
        stream, writer, tool_format = self._stream, self._writer, self._tool_format
        if reasoning:
            yield from self._parse_reasoning(reasoning)
        writer.answer_started = True
        if tool_format and tool_format.call_start:
            yield from self._parse_text_and_calls()
        elif tool_format:
            while (yield from self._try_calls(tool_format)):
                pass
        while not stream.is_exhausted:
            writer.add_text(stream.take_available())
            if not stream.is_complete:
                yield

    def _parse_reasoning(self, markers: ReasoningMarkers) -> Parsing[None]:
        """Consume the reply's reasoning, if it has any, with the newlines around it."""
        stream, writer = self._stream, self._writer
        # The model may repeat the start marker, even if the prompt ends with it.
        while (yield from stream.attempt(self._take_reasoning_start(markers.start))):
            writer.in_reasoning = True
        if not writer.in_reasoning:
            return
        if not writer.layout.continues_reasoning:
            writer.add_reasoning_markup((yield from stream.skip(NEWLINES)))
        if (yield from self._parse_text_and_calls(markers.end)):
            writer.end_reasoning()
            self._update_chars_before_answer()
            writer.add_reasoning_markup((yield from stream.skip(NEWLINES)))
            self._update_chars_before_answer()

    def _update_chars_before_answer(self, num_undecided: int = 0) -> None:
        """Count all consumed text but its last `num_undecided` characters, until the answer."""
        if not self._writer.answer_started:
            self.chars_before_answer = self._stream.num_consumed - num_undecided

    def _take_reasoning_start(self, marker: str) -> Parsing[bool]:
        space = yield from self._stream.skip(WHITESPACE)
        if found := (yield from self._stream.take(marker)):
            self._writer.add_reasoning_markup(space + marker)
        return found

    def _parse_text_and_calls(self, end_marker: str = "") -> Parsing[bool]:
        """Parse up to `end_marker` and return True, or to the reply's end and return False.

        Newlines just before a call or `end_marker` are dropped, so trailing ones are held back.
        """
        stream, writer, tool_format = self._stream, self._writer, self._tool_format
        call_start = tool_format.call_start if tool_format else ""
        markers = tuple(filter(None, (end_marker or self._unmarked_call_start, call_start)))
        newlines: list[str] = []
        while True:
            text, marker = stream.take_until(*markers)
            self._update_chars_before_answer(len(marker))
            if stream.is_complete and not marker:
                writer.add_text("".join(newlines) + text)
                return False
            if settled := text.rstrip("\n"):
                writer.add_text("".join(newlines) + settled)
                newlines.clear()
            newlines.append(text[len(settled) :])
            if not marker:
                yield
            elif marker == end_marker:
                writer.add_reasoning_markup("".join(newlines) + marker)
                return True
            else:
                assert tool_format
                if not (yield from self._try_calls(tool_format, marker)):
                    writer.add_text("".join(newlines) + marker)
                newlines.clear()

    def _try_calls(self, tool_format: ReplyFormat, marker: str = "") -> Parsing[bool]:
        """Let the format parse after `marker`. Put back text that is no call: it may hold one."""
        stream, writer = self._stream, self._writer
        call_head = "" if marker == tool_format.call_start else marker
        writer.call_has_marker = bool(marker) and not call_head
        stream.put_back(call_head)
        if not (yield from stream.attempt(tool_format.parse_calls(stream, writer))):
            stream.cursor += len(call_head)
            return False
        yield from stream.skip(WHITESPACE)
        return True
