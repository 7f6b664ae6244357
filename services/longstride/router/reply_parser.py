"""Splits a reply into reasoning, text and tool calls while it streams.

Each state consumes what it can decide on and holds the rest, so the result is the same however the
text is cut. transformers' ResponseParser gives a call's name and arguments only once it has ended.
"""

import json
import re
import secrets
from collections.abc import Callable

from longstride.router.chat import END_THINK, THINK, Reply, Thinking, ToolFormat
from longstride.router.detokenizer import unfinished_marker
from longstride.router.errors import ApiError, json_object
from longstride.v1.inference_pb2 import GenerateResponse, ToolCall

# A call up to the brace that opens its arguments, if it is in the usual order.
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


class _Undecided(Exception):
    """What comes next depends on text that has not arrived."""


class _Nesting:
    """Follows the depth of JSON text, a character at a time."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = self._escaped = False

    def step(self, char: str) -> None:
        if self._escaped:
            self._escaped = False
        elif self.in_string:
            self._escaped, self.in_string = char == "\\", char != '"'
        else:
            self.in_string = char == '"'
            self.depth += (char in "{[") - (char in "}]")


class ReplyParser:
    def __init__(self, reply: Reply) -> None:
        self.calls = 0
        self._reply = reply
        self._format = reply.tool_format or ToolFormat("", "", "")
        self._answer = self._prose if reply.tool_format else self._plain
        self._state: Callable[[], None] = {
            Thinking.NEVER: self._answer,
            Thinking.MAYBE: self._start,
            Thinking.BEGUN: self._reasoning,
        }[reply.thinking]
        self._held = ""
        self._final = False
        # Characters to drop before the next text.
        self._strip = "\n" if reply.thinking is Thinking.BEGUN else ""
        self._out = GenerateResponse()
        self._nesting = _Nesting()
        self._opening = ""  # What led up to the current call's JSON.
        self._json: list[str] = []  # Its characters, until it proves to be a call.

    def parse(self, text: str, final: bool, response: GenerateResponse) -> None:
        """Writes to `response` what `text` settles."""
        self._held, self._final, self._out = self._held + text, final, response
        try:
            while True:
                if self._strip:
                    self._held = self._held.lstrip(self._strip)
                    self._need_text()
                    self._strip = ""
                self._state()
        except _Undecided:
            pass

    def _start(self) -> None:
        if self._take(THINK):
            self._state, self._strip = self._reasoning, "\n"
        else:
            self._state = self._answer

    def _reasoning(self) -> None:
        self._out.reasoning_content += self._text_before(END_THINK)
        self._need(END_THINK)
        self._state, self._strip = self._answer, "\n"

    def _plain(self) -> None:
        self._out.text += self._held
        self._held = ""
        raise _Undecided

    def _prose(self) -> None:
        if opener := self._format.opener:
            self._out.text += self._text_before(opener)
            self._opening = self._need(opener)
        self._state = self._call_start

    def _call_start(self) -> None:
        if brace := self._take("{"):
            self._opening += brace[:-1]
            self._held = "{" + self._held
            self._state, self._nesting = self._call_head, _Nesting()
        else:
            self._not_a_call()

    def _call_head(self) -> None:
        """Collects JSON until it shows a name and the start of arguments, or ends."""
        self._json.append(self._scan(lambda depth: depth != 1))
        if self._nesting.depth > 1:
            head = _HEAD.fullmatch("".join(self._json))
            if head and self._is_tool(head[1]):
                self._begin_call(head[1], "{")
                self._state = self._arguments
                return
        if self._nesting.depth > 1 or self._ended():
            self._state = self._unusual_call
        else:
            raise _Undecided

    def _unusual_call(self) -> None:
        """A call in another order or without arguments is sent whole."""
        if not self._ended():
            self._json.append(self._scan(lambda depth: depth == 0))
        if not self._ended():
            raise _Undecided
        try:
            call = json_object("call", "".join(self._json))
        except ApiError:
            call = {}
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(name := call.get("name"), str) and self._is_tool(name):
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            self._begin_call(name, text)
            self._state = self._call_end
        else:
            self._not_a_call()

    def _arguments(self) -> None:
        if text := self._scan(lambda depth: depth == 1):
            parts = self._out.tool_calls
            part = parts[-1] if parts else parts.add(index=self.calls - 1)
            part.arguments += text
        if self._nesting.depth > 1 and not self._ended():
            raise _Undecided
        self._state = self._call_tail

    def _call_tail(self) -> None:
        self._scan(lambda depth: depth == 0)
        if not self._ended():
            raise _Undecided
        self._state = self._call_end

    def _call_end(self) -> None:
        closer = self._format.closer or ";"
        if not self._take(closer) and closer.startswith(self._held.strip()):
            self._held = ""  # The output ended inside the closer.
        self._state, self._strip = self._prose, " \t\r\n"

    def _begin_call(self, name: str, arguments: str) -> None:
        call_id = f"call_{secrets.token_hex(12)}"
        call = ToolCall(index=self.calls, id=call_id, name=name, arguments=arguments)
        self._out.tool_calls.append(call)
        self.calls += 1
        self._opening, self._json = "", []

    def _not_a_call(self) -> None:
        self._out.text += self._opening + "".join(self._json)
        self._opening, self._json = "", []
        self._state = self._prose if self._format.opener else self._plain

    def _is_tool(self, name: str) -> bool:
        """Without an opener, only the name tells a call from an answer in JSON."""
        return bool(self._format.opener) or name in self._reply.tool_names

    def _scan(self, stop_at: Callable[[int], bool]) -> str:
        """Consumes JSON until `stop_at(depth)`, or until a tag shows that braces are missing."""
        length = 0
        for char in self._held:
            if char == "<" and not self._nesting.in_string:
                break
            length += 1
            self._nesting.step(char)
            if stop_at(self._nesting.depth):
                break
        text, self._held = self._held[:length], self._held[length:]
        return text

    def _ended(self) -> bool:
        """Whether the current call's JSON is over."""
        if self._nesting.depth == 0 or (self._final and not self._held):
            return True
        return self._held.startswith("<") and not self._nesting.in_string

    def _text_before(self, marker: str) -> str:
        """Consumes text up to the newlines that come before `marker`, or may."""
        end = self._held.find(marker)
        if end >= 0 or not self._final:
            end = end if end >= 0 else unfinished_marker(self._held, [marker])
            end = len(self._held[:end].rstrip("\n"))
        else:
            end = len(self._held)
        text, self._held = self._held[:end], self._held[end:]
        return text

    def _take(self, literal: str) -> str:
        """Consumes and returns whitespace and `literal`, if they come next."""
        rest = self._held.lstrip()
        if rest.startswith(literal):
            end = len(self._held) - len(rest) + len(literal)
            taken, self._held = self._held[:end], self._held[end:]
            return taken
        if literal.startswith(rest) and not self._final:
            raise _Undecided
        return ""

    def _need(self, literal: str) -> str:
        if taken := self._take(literal):
            return taken
        raise _Undecided

    def _need_text(self) -> None:
        if not self._held:
            raise _Undecided
