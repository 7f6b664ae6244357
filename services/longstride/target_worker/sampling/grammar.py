"""Compiles grammars, and follows one request's grammar through its output and its trees.

Any step here can take seconds, so none of it runs on the round's thread: see `masking.py`.
"""

import enum
import functools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from longstride.tokenizer import tokenizer_json
from longstride.v1.job_pb2 import Job

# One bit for each allowed token, lowest first, in whole 32-bit words. None allows them all.
Mask = bytes | None
Consume = Callable[[LLMatcher, int], object]


class GrammarError(ValueError):
    pass


class Compiler:
    def __init__(self, folder: Path, vocab: int, eos: object) -> None:
        """Building the vocabulary's trie takes up to a second, so it is done at start-up.

        `eos` is as config.json has it. The router refuses a mistyped one that it would use.
        """
        self.vocab, self.tokenizer, self._problem = vocab, None, ""
        given = eos if isinstance(eos, list) else [eos]
        ends = [token for token in given if isinstance(token, int) and 0 <= token < vocab]
        try:
            text = tokenizer_json(folder)
            # Fine-tuning tools add tokens without giving them rows in the embedding.
            known = 1 + max(Tokenizer.from_str(text).get_vocab().values())
            self.tokenizer = LLTokenizer(text, n_vocab=max(vocab, known), eos_token=ends or None)
        except Exception as error:  # Such a model still serves everything else.
            self._problem = str(error).replace(str(folder), "the model")
        self.nothing = self.mask_of([])
        self.eos_tokens = self.tokenizer.eos_tokens if self.tokenizer else []
        # The tokens that have rows in the embedding, if the tokenizer has others too.
        surplus = self.tokenizer and self.tokenizer.vocab_size > vocab
        self.embedded: Mask = self.mask_of(range(vocab)) if surplus else None
        self._idle = Grammar(self, "start: /(?s:.*)/")
        # By cache scope too, or the time to the first token would tell of another key's schemas.
        self.grammar = functools.lru_cache(256)(lambda scope, text: Grammar(self, text))

    def mask_of(self, tokens: Sequence[int]) -> bytes:
        """Leaves out tokens beyond the embedding."""
        ids, bits = np.array(tokens, int), np.zeros(-(-self.vocab // 32) * 32, bool)
        bits[ids[ids < self.vocab]] = True
        return np.packbits(bits, bitorder="little").tobytes()

    def compile(self, grammar: str) -> LLMatcher:
        if self.tokenizer is None:
            raise GrammarError(f"grammars cannot use this model's tokenizer.json: {self._problem}")
        # llguidance's defaults refuse many optional properties, large enums and counted repeats.
        limits = LLParserLimits(
            max_items_in_row=20_000,
            initial_lexer_fuel=5_000_000,
            step_lexer_fuel=5_000_000,
            verbose_errors=False,
        )
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0][:500]
            raise GrammarError(f"the grammar cannot be compiled: {cause}")
        matcher.compute_bitmask()  # The first mask builds most of the lexer.
        return matcher

    def unlocked_consume(self) -> Consume:
        """Consumes tokens without the GIL, which llguidance releases only for several matchers."""
        tools = functools.cache(lambda: (LLExecutor(1), self._idle.matcher()))

        def consume(matcher: LLMatcher, token: int) -> None:
            executor, idle = tools()
            executor.consume_token_par([(matcher, token), (idle, token)])

        return consume


class Grammar:
    """Compiled once, by the first thread that needs it."""

    def __init__(self, compiler: Compiler, text: str) -> None:
        self._compile = functools.cache(functools.partial(compiler.compile, text))
        self._lock = threading.Lock()

    def matcher(self) -> LLMatcher:
        with self._lock:
            return self._compile().deep_copy()


def allows(mask: Mask, token: int) -> bool:
    return mask is None or bool(mask[token // 8] >> token % 8 & 1)


def _combine(operation: np.ufunc, first: bytes, second: bytes) -> bytes:
    return operation(np.frombuffer(first, np.uint32), np.frombuffer(second, np.uint32)).tobytes()


class _Phase(enum.Enum):
    WAITING = enum.auto()  # for the start token
    ACTIVE = enum.auto()
    ENDED = enum.auto()  # by an end token, which can only repeat


class Follower:
    """The round's thread calls `feed` and reads the attributes. Other calls need `lock`."""

    _matcher: LLMatcher  # there once `_compiled` is set
    _compiled: bool
    _phase: _Phase
    _read: int  # tokens of the output
    _consumed: int  # tokens that the matcher has taken

    def __init__(self, compiler: Compiler, job: Job) -> None:
        self.lock = threading.Lock()
        self.started = False  # False while it has a grammar to compile or old output to read
        self.root: Mask = None  # the next token's mask, while `ready`
        self.root_seconds = 0.0  # that it took
        self.problem = ""  # why `root` allows nothing
        self._grammar = compiler.grammar(job.cache_salt, job.grammar)
        self._output: list[int] = []
        self._prompt_length, self._root_at = len(job.prompt), -1
        self._start = job.grammar_start_token if job.HasField("grammar_start_token") else None
        self._nothing, self._embedded = compiler.nothing, compiler.embedded
        self._endings = compiler.mask_of([*job.stop_token_ids, *compiler.eos_tokens])
        self._restart()

    @property
    def known(self) -> int:
        """Tokens of the prompt and the output."""
        return self._prompt_length + len(self._output)

    @property
    def ready(self) -> bool:
        return self._root_at == self.known

    def feed(self, tokens: Iterable[int]) -> None:
        self._output += tokens

    def catch_up(self, consume: Consume, deadline: float) -> None:
        """Reads what was fed and computes `root`, unless the monotonic `deadline` comes first."""
        try:
            if not self._compiled:
                self._matcher, self._compiled = self._grammar.matcher(), True
            while self._read < len(self._output):
                self._phase = self._step(self._phase, self._output[self._read], consume)
                self._read += 1
                if self._read < len(self._output) and time.monotonic() > deadline:
                    return
            began = time.thread_time()
            self.root = self._mask(self._phase)
            self.root_seconds = time.thread_time() - began
            self._root_at, self.started = self._prompt_length + self._read, True
        except GrammarError as error:
            self.root, self.problem = self._nothing, str(error)
            self._root_at = self.known

    def visit(
        self, tokens: list[int], parents: list[int], masks: dict[int, Mask], deadline: float
    ) -> None:
        """Adds the masks of the reachable draft nodes until `deadline`, in thread time."""
        children: list[list[int]] = [[] for _ in tokens]
        for node in range(1, len(tokens)):
            children[parents[node]].append(node)

        def descend(node: int, phase: _Phase, mask: Mask) -> None:
            for child in children[node]:
                if allows(mask, tokens[child]) and time.thread_time() < deadline:
                    consumed = self._consumed
                    after = self._step(phase, tokens[child], LLMatcher.consume_token)
                    masks[child] = self._mask(after)
                    descend(child, after, masks[child])
                    if self._consumed > consumed and not self._matcher.rollback(1):
                        raise GrammarError
                    self._consumed = consumed

        try:
            descend(0, self._phase, self.root)
        except GrammarError:  # A draft ran into a dead end, and that must leave no trace.
            self._restart()

    def _restart(self) -> None:
        """`root` stays valid. The next one is computed from the start of the output."""
        self.started = self._compiled = False
        self._read = self._consumed = 0
        self._phase = _Phase.ACTIVE if self._start is None else _Phase.WAITING

    def _mask(self, phase: _Phase) -> Mask:
        if phase is not _Phase.ACTIVE:
            return self._endings if phase is _Phase.ENDED else None
        mask = self._matcher.compute_bitmask()[: len(self._nothing)]
        if self._matcher.is_accepting():
            mask = _combine(np.bitwise_or, mask, self._endings)
        if self._embedded:
            mask = _combine(np.bitwise_and, mask, self._embedded)
        if self._matcher.is_error() or mask == self._nothing:
            raise GrammarError(
                f"the grammar reaches a dead end after {self._read} tokens "
                "of output: nothing can follow them, or the grammar is too complex at that point"
            )
        return self.root if mask == self.root else mask  # Inside a string, a tree has one mask.

    def _step(self, phase: _Phase, token: int, consume: Consume) -> _Phase:
        if phase is _Phase.WAITING:
            return _Phase.ACTIVE if token == self._start else phase
        if phase is _Phase.ENDED or (allows(self._endings, token) and self._matcher.is_accepting()):
            return _Phase.ENDED
        self._consumed += 1
        consume(self._matcher, token)
        return phase
