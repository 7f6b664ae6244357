"""Tries out a grammar in a process of its own.

A small grammar can keep llguidance busy for minutes, or overflow its stack with a chain of
references. That must end neither the router nor, later, the target worker.
"""

import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

CPU_SECONDS = 2
# A fraction of a thread's usual stack, so that what passes here is safe in the target worker.
STACK_BYTES = 2**20


@lru_cache(128)
def grammar_problem(grammar: str) -> str:
    """Why `grammar` cannot be used, or nothing."""
    command = [sys.executable, "-P", __file__]
    child = subprocess.run(command, input=grammar.encode(), capture_output=True)
    if child.returncode < 0:
        return "it is too complex or too deeply nested"
    child.check_returncode()
    return child.stdout.decode()


def _report() -> None:
    # Single bytes, padded so that any token id exists: a real vocabulary takes long to load.
    vocabulary = {char: id for id, char in enumerate(["<eos>", *ByteLevel.alphabet()])}
    backend = Tokenizer(BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = ByteLevel(False), decoders.ByteLevel()
    tokenizer = LLTokenizer(backend.to_str(), n_vocab=2**18, eos_token=0, slices=[])
    grammar, limits = sys.stdin.buffer.read().decode(), LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    sys.stdout.buffer.write(matcher.get_error().encode())


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    ThreadPoolExecutor(1).submit(_report).result()
