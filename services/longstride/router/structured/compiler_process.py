"""The process that compiles grammars for the router, each in a fork of itself.

A small grammar can keep llguidance busy for minutes, fill memory, or overflow the stack with a
chain of references. Then only its fork dies. Each request is a socket, which arrives on standard
input, and the process ends when the router's side of that closes.
"""

import os
import pickle
import re
import resource
import signal
import socket
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

from longstride.router.formats import registry  # noqa: F401  Or each fork would import a format.
from longstride.router.structured.reply_grammar import compile_reply
from longstride.router.structured.spec import Grammar, GrammarError, ReplySpec

MAX_MEMORY_BYTES = 180 * 2**20
# A fraction of a thread's usual stack, so that what passes here is safe in the target worker.
STACK_BYTES = 2 * 2**20
_WARM_UP = ReplySpec("json_schema", '{"pattern": "a"}')


def serve(router: socket.socket) -> None:
    """Fork once for each socket that the router sends, until the router is gone."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Leaves no zombies.
    threading.stack_size(STACK_BYTES)
    compile_reply(_WARM_UP)
    while descriptors := socket.recv_fds(router, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    router.close()
                    _handle_request(connection)
                finally:
                    os._exit(0)


def _handle_request(connection: socket.socket) -> None:
    """Send a byte to show that the work has begun, then the result unless a limit is passed."""
    with connection.makefile("rwb") as stream:
        spec, cpu_seconds = pickle.load(stream)
        connection.sendall(b".")
        # A dying llguidance may quote the grammar, which does not belong in the server's log.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        result = ThreadPoolExecutor(1).submit(_compile, spec).result()
        signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump(result, stream)


def _compile(spec: ReplySpec) -> Grammar | Exception | None:
    """Return the grammar, the error to pass to the router, or None if a limit was passed."""
    try:
        return compile_reply(spec)
    except (MemoryError, RecursionError):
        return None
    except GrammarError as error:
        return error
    except re.error as error:  # From a pattern that is matched against a property's name.
        return GrammarError(f"a pattern is not valid: {error}")
    except Exception:
        return RuntimeError(traceback.format_exc())


if __name__ == "__main__":
    serve(socket.socket(fileno=sys.stdin.fileno()))
