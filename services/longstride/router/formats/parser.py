"""Splits a reply into reasoning, text and tool calls while it streams.

Each state consumes what it can decide on and holds the rest, so the result is the same however the
text is cut. Held text is not read again until it is decided, so the work is linear. transformers'
ResponseParser gives a call's name and arguments only once it has ended.
"""

import re
import secrets
from collections.abc import Callable
from functools import cache

from longstride.router.formats.call_json import Nesting, call_head, stray_text, whole_call
from longstride.router.text.chat import END_THINK, THINK, Reply, Thinking, ToolFormat
from longstride.v1.inference_pb2 import GenerateResponse, ToolCall

_SPACE, _NEWLINES = re.compile(r"\s*"), re.compile(r"\n*")


class _Undecided(Exception):
    """What comes next depends on text that has not arrived."""


class ReplyParser:
    def __init__(self, reply: Reply) -> None:
        self.calls = 0
        self.answering = reply.thinking is Thinking.NEVER  # The answer's text or calls have begun.
        self.before_answer = 0  # Characters of the reply that are known to precede the answer.
        self._tool_names = reply.tool_names
        self._format = reply.tool_format or ToolFormat("", "", "")
        self._answer = self._prose if reply.tool_format else self._plain
        self._state: Callable[[], None] = self._answer if self.answering else self._start
        self._thinking = reply.thinking is Thinking.BEGUN  # <think> is open.
        self._text, self._at = "", 0  # What has arrived, and how far it is consumed.
        self._received = 0
        self._final = False
        self._held: list[str] = []  # Consumed whitespace or JSON whose meaning is still open.
        self._opening = ""  # The current call's opener, with the newlines before it.
        self._nesting = Nesting()
        # Text after a call inside <think>: reasoning if </think> follows, and otherwise the answer.
        self._aside: list[str] = []
        self._call: list[str] = []  # The current call's name and arguments, in pieces.
        self._early_calls: set[str] = set()  # The same, joined, of each call inside <think>.
        self._new_reasoning: list[str] = []
        self._new_text: list[str] = []
        self._out = GenerateResponse()

    def parse(self, text: str, final: bool, response: GenerateResponse) -> None:
        """Writes to `response` what `text` settles."""
        self._text, self._at = self._text[self._at :] + text, 0
        self._received += len(text)
        self._final, self._out = final, response
        try:
            while True:
                self._state()
        except _Undecided:
            pass
        if final:
            self._new_text += self._aside
        if self._new_reasoning:
            response.reasoning_content += _drain(self._new_reasoning)
        if self._new_text:
            response.text += _drain(self._new_text)

    def _start(self) -> None:
        """Drops <think>, also where the prompt has opened it already."""
        self._held.append(self._match(_SPACE))
        if self._take(THINK):
            self._held.clear()
            self._thinking = True
            return
        self._rewind()
        self.answering = not self._thinking
        self._state = self._reasoning_start if self._thinking else self._answer

    def _reasoning_start(self) -> None:
        self._skip(_NEWLINES)
        self._state = self._reasoning

    def _reasoning(self) -> None:
        marker = self._write_until(END_THINK, self._format.opener)
        self.before_answer = self._consumed() - len(marker)
        self._follow(marker)

    def _reasoning_end(self) -> None:
        self._match(_NEWLINES)
        if not self.answering:
            self.before_answer = self._consumed()
        self._skip(_NEWLINES)
        self._state, self.answering = self._answer, True

    def _plain(self) -> None:
        self._write(self._text[self._at :])
        self._at = len(self._text)
        raise _Undecided

    def _prose(self) -> None:
        if opener := self._format.opener:
            self._follow(self._write_until(END_THINK if self._thinking else "", opener))
        else:
            self._state = self._call_start

    def _follow(self, marker: str) -> None:
        if not marker:
            raise _Undecided
        newlines = _drain(self._held)
        if marker == END_THINK:
            self._new_reasoning.append(_drain(self._aside))
            self._state, self._thinking = self._reasoning_end, False
        else:
            self._state, self._opening = self._call_start, newlines + marker

    def _call_start(self) -> None:
        self._held.append(self._match(_SPACE))
        if self._comes("{"):
            self._state, self._nesting = self._call_head, Nesting()
        else:
            self._not_a_call()

    def _call_head(self) -> None:
        """Collects JSON until it shows a name and the start of arguments, or ends."""
        self._held.append(self._scan(lambda depth: depth != 1))
        if self._nesting.depth > 1:
            may_repeat = self._early_calls and not self._thinking
            if not may_repeat and self._is_tool(name := call_head("".join(self._held))):
                self._begin_call(name, "{")
                self._state, self._nesting.lenient = self._arguments, True
                return
        elif not self._ended():
            raise _Undecided
        self._state = self._unusual_call

    def _unusual_call(self) -> None:
        """A call in another order, without arguments, or that may be a repeat is sent whole."""
        self._hold_json()
        name, arguments = whole_call("".join(self._held))
        if not self._thinking and name + arguments in self._early_calls:  # It has been sent.
            self._held.clear()
            self._state = self._call_end
        elif self._is_tool(name):
            self._begin_call(name, arguments)
            self._state = self._call_end
        else:
            self._not_a_call()

    def _arguments(self) -> None:
        if text := self._scan(lambda depth: depth == 1):
            parts = self._out.tool_calls
            part = parts[-1] if parts else parts.add(index=self.calls - 1)
            part.arguments += text
            self._call.append(text)
        if self._nesting.depth > 1 and not self._ended():
            raise _Undecided
        self._state = self._call_tail

    def _call_tail(self) -> None:
        self._hold_json()
        self._write(stray_text(_drain(self._held)))
        self._state = self._call_end

    def _call_end(self) -> None:
        self._skip(_SPACE)
        closer = self._format.closer or ";"
        # The output may end inside the closer.
        if self._comes(closer) or closer.startswith(self._ahead(closer)):
            self._at += len(self._ahead(closer))
        if self._thinking:
            self._early_calls.add("".join(self._call))
        self._state = self._after_call

    def _after_call(self) -> None:
        self._skip(_SPACE)
        self._state = self._prose

    def _begin_call(self, name: str, arguments: str) -> None:
        call_id = f"call_{secrets.token_hex(12)}"
        call = ToolCall(index=self.calls, id=call_id, name=name, arguments=arguments)
        self._out.tool_calls.append(call)
        self._call = [name, arguments]
        self.calls += 1
        self.answering = True
        self._held.clear()

    def _not_a_call(self) -> None:
        """What followed the opener is read again, since it may hold a marker."""
        self._write(self._opening)
        self._rewind()
        if not self.answering:
            self._state = self._reasoning
        else:
            self._state = self._prose if self._format.opener else self._plain

    def _is_tool(self, name: str) -> bool:
        """Without an opener, or in reasoning, only the name tells a call from other JSON."""
        if self._format.opener and not self._thinking:
            return bool(name)
        return name in self._tool_names

    def _write(self, text: str) -> None:
        if not self.answering:
            self._new_reasoning.append(text)
        else:
            (self._aside if self._thinking else self._new_text).append(text)

    def _write_until(self, *markers: str) -> str:
        """Consumes and returns the next marker, if one has come. Holds the newlines before it."""
        found = _any_of(markers).search(self._text, self._at)
        end = found.start() if found else len(self._text)
        if not found and not self._final:
            # No marker holds its first character twice.
            starts = (
                (self._text.rfind(marker[0], self._at), marker) for marker in markers if marker
            )
            end = min(
                (at for at, marker in starts if at >= 0 and marker.startswith(self._text[at:])),
                default=end,
            )
        text = self._text[self._at : end]
        last = self._final and not found
        settled = text if last else text.rstrip("\n")
        if settled or last:
            self._write(_drain(self._held) + settled)
        self._held.append(text[len(settled) :])
        self._at = found.end() if found else end
        return found[0] if found else ""

    def _hold_json(self) -> None:
        """Holds the rest of the current call's JSON."""
        if not self._ended():
            self._held.append(self._scan(lambda depth: depth == 0))
        if not self._ended():
            raise _Undecided

    def _scan(self, stop_at: Callable[[int], bool]) -> str:
        start, self._at = self._at, self._nesting.follow(self._text, self._at, stop_at)
        return self._text[start : self._at]

    def _ended(self) -> bool:
        """Whether the current call's JSON is over."""
        exhausted = self._final and self._at == len(self._text)
        return self._nesting.depth == 0 or self._nesting.broken or exhausted

    def _rewind(self) -> None:
        """Puts the held text back."""
        held = _drain(self._held)
        if len(held) <= self._at:
            self._at -= len(held)
        else:
            self._text, self._at = held + self._text[self._at :], 0

    def _consumed(self) -> int:
        return self._received - len(self._text) + self._at

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        assert found
        self._at = found.end()
        return found[0]

    def _skip(self, pattern: re.Pattern[str]) -> None:
        """Drops `pattern`, and waits for what follows it."""
        self._match(pattern)
        if self._at == len(self._text):
            raise _Undecided

    def _ahead(self, literal: str) -> str:
        return self._text[self._at : self._at + len(literal)]

    def _comes(self, literal: str) -> bool:
        ahead = self._ahead(literal)
        if ahead != literal and literal.startswith(ahead) and not self._final:
            raise _Undecided
        return ahead == literal

    def _take(self, literal: str) -> bool:
        """Consumes `literal` if it comes next."""
        if comes := self._comes(literal):
            self._at += len(literal)
        return comes


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(marker) for marker in markers if marker))


def _drain(pieces: list[str]) -> str:
    text = "".join(pieces)
    pieces.clear()
    return text
