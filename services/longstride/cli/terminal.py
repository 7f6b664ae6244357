"""Prints a streamed answer on a terminal. The text is never taken as markup or escape codes."""

import sys
import time
from collections.abc import Iterable, Iterator
from itertools import cycle

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from longstride.client.inference import Chunk, Result, join_chunks
from longstride.client.printable import printable

ROUND_COLORS = ["cyan", "yellow", "magenta", "green"]


class AnswerPrinter:
    """Prints one answer's text to standard output, and its speed to standard error."""

    def __init__(self, stream: Iterable[Chunk]) -> None:
        self._stream = stream
        self._chunks: list[Chunk] = []
        self._num_decoded = 0  # Tokens after the first chunk, which comes from the prefill.
        self._first_chunk_at = self._decode_seconds = 0.0

    def show(self, color_rounds: bool) -> Result:
        """Print the answer as it arrives, and return all of it."""
        console = Console()
        if color_rounds and console.is_terminal:
            self._show_live(console)
        else:
            self._show_plain(console)
        result = join_chunks(self._chunks)
        usage = result.usage
        stats = [f"{usage.completion_tokens} tokens"]
        if usage.speculation.rounds and self._decode_seconds:
            per_round = (usage.completion_tokens - 1) / usage.speculation.rounds
            stats += [self._format_speed(), f"{per_round:.2f} tokens a round"]
        if result.finish_reason == "length":
            stats.append("cut off at the length limit")
        print(f"[{', '.join(stats)}]", file=sys.stderr)
        return result

    def _read_rounds(self) -> Iterator[Text]:
        """Yield each round's text, and update the timings as it arrives."""
        for chunk in self._stream:
            if self._chunks:
                self._num_decoded += len(chunk.token_ids)
                self._decode_seconds = time.perf_counter() - self._first_chunk_at
            else:
                self._first_chunk_at = time.perf_counter()
            self._chunks.append(chunk)
            yield Text.assemble((printable(chunk.reasoning_content), "dim"), printable(chunk.text))

    def _format_speed(self) -> str:
        return (
            f"{self._num_decoded / self._decode_seconds:.1f} tokens/s"
            if self._decode_seconds
            else ""
        )

    def _show_plain(self, console: Console) -> None:
        for text in self._read_rounds():
            # Not through rich, which would turn tabs into spaces.
            console.file.write(text.plain)
            console.file.flush()
        console.line()

    def _show_live(self, console: Console) -> None:
        """Print each round in its own color. Only the last line and the speed are redrawn."""
        line = Text()
        with Live(console=console, transient=True, refresh_per_second=20) as live:
            for text, color in zip(self._read_rounds(), cycle(ROUND_COLORS)):
                text.stylize(color)
                *finished, line = (line + text).split("\n", allow_blank=True)
                live.update(Group(line, Text(self._format_speed(), "reverse")))
                for finished_line in finished:
                    console.print(finished_line)
        console.print(line)
