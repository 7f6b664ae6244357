"""A cursor over a reply's text, for parsers that run while the text is still arriving."""

import re
from collections.abc import Generator
from functools import cache
from typing import TypeVar

_Result = TypeVar("_Result")
# A parser is a generator. It yields to wait for more text, and returns its result. Once the stream
# `is_complete`, it must finish without waiting.
Parsing = Generator[None, None, _Result]

WHITESPACE, NEWLINES = re.compile(r"\s*"), re.compile(r"\n*")


class TextStream:
    """The part of a reply that has arrived, and how far it has been consumed.

    Consumed text is dropped, or set aside after a checkpoint. It is not copied or scanned again
    for each new piece, so parsing takes linear time.
    """

    def __init__(self) -> None:
        self.buffer = ""
        self.cursor = 0  # in `buffer`
        self.is_complete = False  # No more text will arrive.
        self._num_received = 0
        self._checkpoint: int | None = None  # in `buffer`
        self._since_checkpoint: list[str] = []  # What has left `buffer` after the checkpoint.

    def feed(self, text: str, final: bool) -> None:
        if self._checkpoint is not None:
            self._since_checkpoint.append(self.buffer[self._checkpoint : self.cursor])
            self._checkpoint = 0
        self.buffer, self.cursor = self.buffer[self.cursor :] + text, 0
        self._num_received += len(text)
        self.is_complete = final

    @property
    def num_consumed(self) -> int:
        """The number of the whole reply's characters that lie before the cursor."""
        return self._num_received - len(self.buffer) + self.cursor

    @property
    def is_exhausted(self) -> bool:
        """Whether the reply has ended and all of it is consumed."""
        return self.is_complete and self.cursor == len(self.buffer)

    def set_checkpoint(self) -> None:
        """Remember the cursor's place until `rewind` or `drop_checkpoint`."""
        self._checkpoint, self._since_checkpoint = self.cursor, []

    def drop_checkpoint(self) -> None:
        self._checkpoint, self._since_checkpoint = None, []

    def rewind(self) -> None:
        """Move the cursor back to the checkpoint."""
        assert self._checkpoint is not None
        self.cursor = self._checkpoint
        if self._since_checkpoint:  # Then the checkpoint is at the start of the buffer.
            self.buffer = "".join(self._since_checkpoint) + self.buffer
        self.drop_checkpoint()

    def attempt(self, parsing: Parsing[bool]) -> Parsing[bool]:
        """Run `parsing`, and put back what it consumed if it fails. It replaces a checkpoint."""
        self.set_checkpoint()
        if succeeded := (yield from parsing):
            self.drop_checkpoint()
        else:
            self.rewind()
        return succeeded

    def take_available(self) -> str:
        """Consume and return all the text that has arrived."""
        text, self.cursor = self.buffer[self.cursor :], len(self.buffer)
        return text

    def take_until(self, *markers: str) -> tuple[str, str]:
        """Consume and return the text before the first of `markers`, and that marker.

        This does not wait. If no marker has arrived, the second string is empty, and the text
        stops before anything that may become one.
        """
        start = self.cursor
        found = _marker_pattern(markers, self.is_complete).search(self.buffer, start)
        if not found:
            self.cursor = len(self.buffer)
            return self.buffer[start:], ""
        marker = found[0] if found[0] in markers else ""
        self.cursor = found.start() + len(marker)
        return self.buffer[start : found.start()], marker

    def skip(self, run: re.Pattern[str]) -> Parsing[str]:
        """Consume a run of characters such as WHITESPACE, and return it once it has ended."""
        pieces = []
        while True:
            found = run.match(self.buffer, self.cursor)
            assert found
            pieces.append(found[0])
            self.cursor = found.end()
            if self.cursor < len(self.buffer) or self.is_complete:
                return "".join(pieces)
            yield

    def starts_with(self, text: str) -> Parsing[bool]:
        """Wait until it is known whether `text` comes next, and consume nothing."""
        while (ahead := self._peek(len(text))) != text:
            if self.is_complete or not text.startswith(ahead):
                return False
            yield
        return True

    def continues_with(self, text: str) -> Parsing[bool]:
        """Act as `starts_with`, but also return True if the reply ends before all of `text`."""
        return (yield from self.starts_with(text)) or text.startswith(self._peek(len(text)))

    def peek(self, run: re.Pattern[str], offset: int) -> Parsing[str]:
        """Wait for the end of a run `offset` characters ahead, and return it without consuming it.

        The run is scanned again for each new piece, so its pattern must bound its length.
        """
        while True:
            found = run.match(self.buffer, self.cursor + offset)
            assert found
            if found.end() < len(self.buffer) or self.is_complete:
                return found[0]
            yield

    def put_back(self, marker: str) -> None:
        """Move the cursor back over a marker that was consumed since the last wait."""
        self.cursor -= len(marker)

    def take(self, marker: str) -> Parsing[bool]:
        """Consume `marker` if it comes next, and return whether it did."""
        if found := (yield from self.starts_with(marker)):
            self.cursor += len(marker)
        return found

    def skip_end_marker(self, marker: str) -> Parsing[None]:
        """Consume whitespace, then `marker` if it is there, even if the reply ends inside it."""
        yield from self.skip(WHITESPACE)
        if (yield from self.continues_with(marker)):
            self.cursor = min(self.cursor + len(marker), len(self.buffer))

    def _peek(self, length: int) -> str:
        return self.buffer[self.cursor : self.cursor + length]


@cache
def _marker_pattern(markers: tuple[str, ...], is_complete: bool) -> re.Pattern[str]:
    """Match any of the markers or, while more text may come, the start of one at the very end."""
    options = list(map(re.escape, markers))
    if not is_complete:
        starts = {marker[:end] for marker in markers for end in range(1, len(marker))}
        options += (re.escape(start) + r"\Z" for start in starts)
    return re.compile("|".join(options))
