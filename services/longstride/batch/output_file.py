"""The output of a batch, which is also its only record of what has been done.

A line is appended as soon as its request is answered, so a kill can tear only the last one. Every
other change writes a new file, which then replaces the old one whole.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from longstride.batch.input_file import ID_PREFIX, BatchRequest
from longstride.errors import SetupError

# A request with one of these statuses would get it again, so a later run does not repeat it.
_FINAL_STATUSES = (200, 400, 413)
_LINE_START = f'{{"id": "{ID_PREFIX}'.encode()


@dataclass(frozen=True)
class Answer:
    """The server's response to one request."""

    status_code: int
    request_id: str
    body: Any
    error: dict[str, str] | None  # With `code` and `message`. None for a success.
    ignored_fields: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class _Line:
    """A line that is to stay in the file."""

    offset: int
    error: str | None


class OutputFile:
    """Has at most one line for each request. While it is open, no other run can open it."""

    def __init__(self, path: Path, requests: Mapping[str, BatchRequest]) -> None:
        self._path, self._requests = path, requests
        self._lines: dict[str, _Line] = {}  # By custom_id, in the order of the file.
        self._is_tidy = True  # The file holds just `_lines`, and ends in a newline.
        self._file = _open_locked(path)

    def close(self) -> None:
        with suppress(OSError):  # Only a write that has already raised can be left to flush.
            self._file.close()

    def read_earlier_lines(self) -> None:
        """Find the requests that are done. Raise SetupError if a line is not from this input."""
        self._file.seek(offset := 0)
        for number, data in enumerate(self._file, 1):
            try:
                is_kept = self._read_line(data, offset)
            except ValueError as error:
                raise SetupError(
                    f"{self._path} is not the output of this input, and was left as it is: "
                    f"its line {number} {error}. Name another output file."
                ) from None
            self._is_tidy &= is_kept and data.endswith(b"\n")
            offset += len(data)

    def unanswered(self) -> list[BatchRequest]:
        return [request for name, request in self._requests.items() if name not in self._lines]

    def failures(self) -> list[tuple[BatchRequest, str]]:
        """Return each request whose line has an error, with its message."""
        lines = ((self._requests[name], line.error) for name, line in self._lines.items())
        return [(request, error) for request, error in lines if error is not None]

    def append(self, request: BatchRequest, answer: Answer) -> None:
        response = {name: getattr(answer, name) for name in ("status_code", "request_id", "body")}
        fields = {"id": request.id, "custom_id": request.custom_id, "response": response}
        data = json.dumps(fields | {"error": answer.error}).encode() + b"\n"
        with _reporting_failed_write(self._path):
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(data)
            self._file.flush()
        message = answer.error["message"] if answer.error else None
        self._lines[request.custom_id] = _Line(offset, message)

    def drop_outdated_lines(self) -> None:
        """Remove a torn line, and the lines of requests that are to run again."""
        if not self._is_tidy:
            self._rewrite(list(self._lines))

    def sort(self) -> None:
        """Put the lines in the order of the input."""
        order = [name for name in self._requests if name in self._lines]
        if order != list(self._lines) or not self._is_tidy:
            self._rewrite(order)

    def _read_line(self, data: bytes, offset: int) -> bool:
        """Keep the line of an earlier run if its answer is final, and return whether it is."""
        if not data.strip():
            return False
        try:
            fields = json.loads(data)
            custom_id, request_id = fields["custom_id"], fields["id"]
            status, error = fields["response"]["status_code"], fields["error"]
            request, message = self._requests.get(custom_id), error and error["message"]
        except (ValueError, LookupError, TypeError, RecursionError):
            if _is_torn(data):
                return False
            raise ValueError("is not a line of a batch's output") from None
        if request is None:
            raise ValueError(f"has the custom_id {custom_id!r:.100}, which the input lacks")
        if custom_id in self._lines:
            raise ValueError(f"repeats the custom_id {custom_id!r:.100}")
        if request_id != request.id and not error:  # A request that failed may have been corrected.
            raise ValueError(
                f"answers another request than line {request.line_number} of the input, "
                "or one with other options"
            )
        if request_id == request.id and status in _FINAL_STATUSES:
            self._lines[custom_id] = _Line(offset, message)
        return custom_id in self._lines

    def _rewrite(self, order: list[str]) -> None:
        path, lines = self._path.resolve(), {}
        temporary = path.with_name(f".{path.name}.new")
        with _reporting_failed_write(self._path):
            new_file = _open_locked(temporary)
            try:
                new_file.truncate(new_file.seek(0))  # A run that was killed may have left it.
                for name in order:
                    lines[name] = _Line(new_file.tell(), self._lines[name].error)
                    self._file.seek(self._lines[name].offset)
                    new_file.write(self._file.readline().removesuffix(b"\n") + b"\n")
                new_file.flush()
                os.fsync(new_file.fileno())
                shutil.copymode(path, temporary)
                temporary.replace(path)
            except BaseException:
                temporary.unlink(missing_ok=True)
                new_file.close()
                raise
        self.close()
        self._file, self._lines, self._is_tidy = new_file, lines, True


def _is_torn(data: bytes) -> bool:
    """Whether `data` is the start of one of our lines. A loss of power can pad it with zeros."""
    start = data.rstrip(b"\0")[: len(_LINE_START)]
    return not data.endswith(b"\n") and _LINE_START.startswith(start)


def _open_locked(path: Path) -> BinaryIO:
    if path.exists() and not path.is_file():
        raise SetupError(f"cannot write {path}: the output must be a regular file")
    try:
        file = path.open("a+b")
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from error
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # Its writer may replace it.
            return file
    file.close()
    raise SetupError(f"another batch is writing {path}")


@contextmanager
def _reporting_failed_write(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "its whole lines are safe, so fix that and run the same command again"
        raise SetupError(f"cannot write {path}: {error.strerror}; {remedy}") from error
