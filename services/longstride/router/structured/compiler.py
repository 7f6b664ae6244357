"""The router's client of the grammar compiler's process, with its queues and its cache."""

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
_ENTRY_OVERHEAD_BYTES = 1024  # What an entry costs besides its text.

CompileResult = Grammar | GrammarError


class _CompileQueue:
    """Runs at most `num_threads` compilations at once, each for at most `cpu_seconds`."""

    def __init__(self, num_threads: int, cpu_seconds: float) -> None:
        self.threads, self.cpu_seconds = ThreadPoolExecutor(num_threads, "grammar"), cpu_seconds


class Compiler:
    """Compiles grammars in other processes. A cancelled request leaves the queue."""

    def __init__(self, cache_bytes: int = CACHE_BYTES) -> None:
        # Every grammar has a short try first, so those that need longer wait only for each other.
        self._quick_queue = _CompileQueue(4, cpu_seconds=0.1)
        self._slow_queue = _CompileQueue(2, cpu_seconds=0.75)
        self._process: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._lock = threading.Lock()
        self._compiling: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._cache: OrderedDict[bytes, CompileResult] = OrderedDict()
        self._free_cache_bytes = cache_bytes

    def start(self) -> socket.socket:
        """Start the compiler's process unless it runs, and return its socket without waiting."""
        with self._lock:
            if self._process is None or self._process[0].poll() is not None:
                ours, theirs = socket.socketpair()
                with theirs:
                    command = [sys.executable, "-P", "-m", f"{__package__}.compiler_process"]
                    # In a session of its own, so that it outlasts a Ctrl-C while the router drains.
                    process = subprocess.Popen(
                        command, stdin=theirs.fileno(), start_new_session=True
                    )
                self._process = process, ours
            return self._process[1]

    async def compile(self, spec: ReplySpec) -> CompileResult:
        """Return the spec's grammar or error. Concurrent requests for it share one compilation."""
        key = hashlib.sha256(repr(spec).encode()).digest()
        async with self._compiling.setdefault(key, asyncio.Lock()):
            if key not in self._cache:
                return self._add_to_cache(key, await self._compile_uncached(spec))
            self._cache.move_to_end(key)
            return self._cache[key]

    async def _compile_uncached(self, spec: ReplySpec) -> CompileResult:
        result = await self._run_in(spec, self._quick_queue)
        if isinstance(result, Grammar):
            return result
        if (relaxed := spec.with_only_strict_schemas()) == spec:
            return result or await self._run_in(spec, self._slow_queue) or GrammarError(TOO_COMPLEX)
        # The schema of a tool that is not strict must never make the request fail.
        fallback = await self.compile(relaxed)
        if result is None and isinstance(fallback, Grammar):
            result = await self._run_in(spec, self._slow_queue)
        return result if isinstance(result, Grammar) else fallback

    async def _run_in(self, spec: ReplySpec, queue: _CompileQueue) -> CompileResult | None:
        return await asyncio.wrap_future(
            queue.threads.submit(self._compile_in_fork, spec, queue.cpu_seconds)
        )

    def _compile_in_fork(self, spec: ReplySpec, cpu_seconds: float) -> CompileResult | None:
        """Have a fork compile `spec`. Return None if it ran out of time, memory or stack."""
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

    def _add_to_cache(self, key: bytes, result: CompileResult) -> CompileResult:
        self._cache[key] = result
        self._free_cache_bytes -= _cache_entry_bytes(result)
        while self._free_cache_bytes < 0:
            self._free_cache_bytes += _cache_entry_bytes(self._cache.popitem(last=False)[1])
        return result


def _cache_entry_bytes(result: CompileResult) -> int:
    text = result.text if isinstance(result, Grammar) else result.problem
    return sys.getsizeof(text) + _ENTRY_OVERHEAD_BYTES
