"""The output of APIs whose reply is a list of blocks: Responses' items and Anthropic's content."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

from pydantic_core import to_json

from longstride.router.api.base import Json, ResponseWriter
from longstride.router.errors import unavailable
from longstride.router.jobs import PreparedPrompt
from longstride.v1.inference_pb2 import GenerateResponse

BlockKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    """An unbroken run of reasoning or of text, or one tool call, whose text is its arguments."""

    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""
    deltas: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.deltas)


class BlockWriter(ResponseWriter):
    """Cuts a call's one output into blocks. In a stream, each ends before the next starts."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.last = GenerateResponse()  # Once the output has finished, this says why.

    @abstractmethod
    def start_events(self, block: Block) -> bytes: ...

    @abstractmethod
    def delta_event(self, block: Block, delta: str) -> bytes: ...

    @abstractmethod
    def stop_events(self, block: Block) -> bytes: ...

    @abstractmethod
    def finish_events(self) -> bytes:
        """Return the events that follow the last block's."""

    @abstractmethod
    def finished_json(self) -> bytes:
        """Return the response that is not streamed."""

    async def start(self, request_id: str, prompts: Sequence[PreparedPrompt]) -> None:
        self.request_id, self.prompt = request_id, prompts[0]

    def events(self, index: int, response: GenerateResponse) -> bytes:
        events = []
        for block, delta, is_new in self.cut(response):
            if is_new:
                if block.index:
                    events.append(self.stop_events(self.blocks[block.index - 1]))
                events.append(self.start_events(block))
            if delta:
                events.append(self.delta_event(block, delta))
        return b"".join(events)

    def closing_events(self) -> bytes:
        self._check_not_aborted()
        return (self.stop_events(self.blocks[-1]) if self.blocks else b"") + self.finish_events()

    def whole(self, outputs: Iterable[Iterable[GenerateResponse]]) -> Iterator[bytes]:
        for response in chain.from_iterable(outputs):
            self.cut(response)
            yield b""  # There is nothing to send yet, but other calls may run.
        self._check_not_aborted()
        yield self.finished_json()

    def cut(self, response: GenerateResponse) -> list[tuple[Block, str, bool]]:
        """Add a response to the blocks. Return each delta, its block, and whether that is new."""
        self.last, parts = response, []
        calls = response.tool_calls
        if calls and not calls[0].id:  # The rest of an open call comes before all else.
            parts.append(self._extend("call", calls[0].arguments))
        if reasoning := response.reasoning_content:
            parts.append(self._extend("reasoning", reasoning))
        if text := response.text:
            parts.append(self._extend("text", text))
        for call in calls:
            if call.id:
                block = Block("call", len(self.blocks), call.id, call.name, [call.arguments])
                self.blocks.append(block)
                parts.append((block, call.arguments, True))
        return parts

    def _extend(self, kind: BlockKind, delta: str) -> tuple[Block, str, bool]:
        blocks = self.blocks
        if is_new := not blocks or blocks[-1].kind != kind:
            blocks.append(Block(kind, len(blocks)))
        blocks[-1].deltas.append(delta)
        return blocks[-1], delta, is_new

    def _check_not_aborted(self) -> None:
        """Neither API has a stop reason for this, and an agent would take any for an answer."""
        if self.last.finish_reason == "abort":
            raise unavailable("the server's operator aborted the request: send it again")


def encode_json(value: object) -> bytes:
    return to_json(value, ensure_ascii=True)  # Some readers of events split lines at U+2028.


def json_with(fields: Json, **encoded: bytes) -> bytes:
    """Encode an object that has `fields`, and further fields whose values are JSON already."""
    pieces = [encode_json(fields)[:-1]]
    for name, value in encoded.items():
        pieces += b',"%b":' % name.encode(), value
    return b"".join([*pieces, b"}"])


def json_list(encoded: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(encoded)


def named_event(name: str, fields: Json, **encoded: bytes) -> bytes:
    """Encode a server-sent event whose name is also its data's `type`."""
    data = json_with({"type": name, **fields}, **encoded)
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)
