"""Shows a model's text on a terminal as text, never as markup or escape codes."""

import re
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import cycle

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from longstride.client.inference import Chunk, Result, join

COLOURS = ["cyan", "yellow", "magenta", "green"]
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Drops carriage returns and spells out other control characters, but for newline and tab."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r", ""))


class Answer:
    """One streamed answer. The text goes to standard output and its speed to standard error."""

    def __init__(self, stream: Iterable[Chunk]) -> None:
        self._stream = stream
        self._chunks: list[Chunk] = []
        self._decoded = 0  # Tokens after the first chunk, which the prefill gives.
        self._start = self._seconds = 0.0

    def show(self, rounds: bool) -> Result:
        console = Console()
        if rounds and console.is_terminal:
            self._show_live(console)
        else:
            self._show_plain(console)
        result = join(self._chunks)
        usage = result.usage
        figures = [f"{usage.completion_tokens} tokens"]
        if usage.speculation.rounds and self._seconds:
            per_round = (usage.completion_tokens - 1) / usage.speculation.rounds
            figures += [self._speed(), f"{per_round:.2f} tokens a round"]
        if result.finish_reason == "length":
            figures.append("cut off at the length limit")
        print(f"[{', '.join(figures)}]", file=sys.stderr)
        return result

    def _texts(self) -> Iterator[Text]:
        """Each round's text, timed as it arrives."""
        for chunk in self._stream:
            if self._chunks:
                self._decoded += len(chunk.token_ids)
                self._seconds = time.perf_counter() - self._start
            else:
                self._start = time.perf_counter()
            self._chunks.append(chunk)
            yield Text.assemble((printable(chunk.reasoning_content), "dim"), printable(chunk.text))

    def _speed(self) -> str:
        return f"{self._decoded / self._seconds:.1f} tokens/s" if self._seconds else ""

    def _show_plain(self, console: Console) -> None:
        for text in self._texts():
            # Not through rich, which would turn tabs into spaces.
            console.file.write(text.plain)
            console.file.flush()
        console.line()

    def _show_live(self, console: Console) -> None:
        """Finished lines scroll away as usual. Only the last and the speed are redrawn."""
        line = Text()
        with Live(console=console, transient=True, refresh_per_second=20) as live:
            for text, colour in zip(self._texts(), cycle(COLOURS)):
                text.stylize(colour)
                *finished, line = (line + text).split("\n", allow_blank=True)
                live.update(Group(line, Text(self._speed(), "reverse")))
                for whole in finished:
                    console.print(whole)
        console.print(line)
