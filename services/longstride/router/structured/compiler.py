"""The router's end of the helper process: who compiles when, and what is remembered."""

import asyncio
import hashlib
import pickle
import socket
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from longstride.router.structured.spec import TOO_COMPLEX, Grammar, GrammarError, ReplySpec

CACHE_BYTES = 32 * 2**20
_ENTRY_BYTES = 1024  # What an entry costs besides its text.

Result = Grammar | GrammarError


class _Lane:
    """At most `width` grammars are compiled at once, each for `cpu_seconds`."""

    def __init__(self, width: int, cpu_seconds: float) -> None:
        self.threads, self.cpu_seconds = ThreadPoolExecutor(width, "grammar"), cpu_seconds


class Compiler:
    """All the work is done in other processes. A caller that leaves gives up its place in line."""

    def __init__(self, cache_bytes: int = CACHE_BYTES) -> None:
        # Every grammar has a short try first, so those that need longer wait only for each other.
        self._quick, self._slow = _Lane(4, cpu_seconds=0.1), _Lane(2, cpu_seconds=0.75)
        self._helper: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._lock = threading.Lock()
        self._compiling: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._results: OrderedDict[bytes, Result] = OrderedDict()
        self._spare_bytes = cache_bytes

    def start(self) -> socket.socket:
        """Starts the helper unless it is running, without waiting for it."""
        with self._lock:
            if self._helper is None or self._helper[0].poll() is not None:
                ours, theirs = socket.socketpair()
                with theirs:
                    command = [sys.executable, "-P", "-m", f"{__package__}.helper"]
                    # In a session of its own, so that it outlasts a Ctrl-C while the router drains.
                    process = subprocess.Popen(
                        command, stdin=theirs.fileno(), start_new_session=True
                    )
                self._helper = process, ours
            return self._helper[1]

    async def compile(self, spec: ReplySpec) -> Result:
        """Callers that ask for the same grammar at once share one compilation."""
        key = hashlib.sha256(repr(spec).encode()).digest()
        async with self._compiling.setdefault(key, asyncio.Lock()):
            if key not in self._results:
                return self._remember(key, await self._compile(spec))
            self._results.move_to_end(key)
            return self._results[key]

    async def _compile(self, spec: ReplySpec) -> Result:
        result = await self._queue(spec, self._quick)
        if isinstance(result, Grammar):
            return result
        if (relaxed := spec.relaxed()) == spec:
            return result or await self._queue(spec, self._slow) or GrammarError(TOO_COMPLEX)
        # What a tool that is not strict asks for never costs the caller the request.
        fallback = await self.compile(relaxed)
        if result is None and isinstance(fallback, Grammar):
            result = await self._queue(spec, self._slow)
        return result if isinstance(result, Grammar) else fallback

    async def _queue(self, spec: ReplySpec, lane: _Lane) -> Result | None:
        return await asyncio.wrap_future(lane.threads.submit(self._ask, spec, lane.cpu_seconds))

    def _ask(self, spec: ReplySpec, cpu_seconds: float) -> Result | None:
        """None if the grammar passed a limit."""
        ours, theirs = socket.socketpair()
        with ours, theirs, ours.makefile("rb") as stream:
            socket.send_fds(self.start(), [b"."], [theirs.fileno()])
            theirs.close()
            ours.sendall(pickle.dumps((spec, cpu_seconds)))
            if not stream.read(1):
                raise ConnectionError("the grammar compiler has stopped")
            answer = stream.read()
        result = pickle.loads(answer) if answer else None
        if isinstance(result, RuntimeError):
            raise result
        return result

    def _remember(self, key: bytes, result: Result) -> Result:
        self._results[key] = result
        self._spare_bytes -= _size(result)
        while self._spare_bytes < 0:
            self._spare_bytes += _size(self._results.popitem(last=False)[1])
        return result


def _size(result: Result) -> int:
    text = result.text if isinstance(result, Grammar) else result.problem
    return sys.getsizeof(text) + _ENTRY_BYTES
