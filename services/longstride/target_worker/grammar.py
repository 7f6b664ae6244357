"""Compiles grammars, and follows one request's grammar through its output and its trees."""

import enum
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from longstride.v1.job_pb2 import Job


class GrammarError(ValueError):
    pass


class Compiler:
    def __init__(self, folder: Path, vocab: int, eos: int | list[int] | None) -> None:
        """Building the vocabulary's trie takes up to a second, so it is done at start-up."""
        self.tokenizer, self._problem = None, ""
        try:
            text = (folder / "tokenizer.json").read_text("utf-8-sig")
            self.tokenizer = LLTokenizer(text, n_vocab=vocab, eos_token=eos)
        except (OSError, ValueError) as error:  # Such a model still serves everything else.
            self._problem = error.strerror or "" if isinstance(error, OSError) else str(error)
        self.compile = functools.lru_cache(256)(self._compile)

    def _compile(self, grammar: str) -> LLMatcher:
        if self.tokenizer is None:
            raise GrammarError(f"grammars cannot use this model's tokenizer.json: {self._problem}")
        # An optional property takes four items, and the default of 2,000 is soon reached.
        limits = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # The first mask builds most of the lexer.
        if matcher.is_error():
            raise GrammarError(f"the grammar cannot be compiled: {matcher.get_error()}")
        return matcher


class _Phase(enum.Enum):
    WAITING = enum.auto()  # for the start token
    ACTIVE = enum.auto()
    ENDED = enum.auto()  # by an end token, which can only repeat


class Follower:
    def __init__(self, compiler: Compiler, job: Job) -> None:
        assert compiler.tokenizer
        self._compiled = compiler.compile(job.grammar)
        self._matcher = self._compiled.deep_copy()
        self._consumed: list[int] = []
        self.known = len(job.prompt)  # tokens of the prompt and the output
        self._start = job.grammar_start_token if job.HasField("grammar_start_token") else None
        self._phase = _Phase.ACTIVE if self._start is None else _Phase.WAITING
        self._eos = set(compiler.tokenizer.eos_tokens)
        self._endings = np.zeros(-(-compiler.tokenizer.vocab_size // 32), np.uint32)
        for token in (*job.stop_token_ids, *self._eos):
            self._endings[token // 32] |= 1 << token % 32

    def advance(self, tokens: list[int]) -> None:
        self.known += len(tokens)
        for token in tokens:
            self._phase = self._step(self._phase, token)

    def masks(self, tokens: list[int], parents: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        """(node, allowed tokens) for each node of a tree that is restricted and can be reached."""
        children: list[list[int]] = [[] for _ in tokens]
        for node in range(1, len(tokens)):
            children[parents[node]].append(node)

        def visit(node: int, phase: _Phase) -> Iterator[tuple[int, np.ndarray]]:
            mask, depth = self._mask(phase), len(self._consumed)
            if mask is not None:
                yield node, mask
            for child in children[node]:
                token = tokens[child]
                if mask is None or mask[token // 32] >> token % 32 & 1:
                    yield from visit(child, self._step(phase, token))
                    self._rewind(depth)

        return visit(0, self._phase)

    def _mask(self, phase: _Phase) -> np.ndarray | None:
        if phase is not _Phase.ACTIVE:
            return self._endings if phase is _Phase.ENDED else None
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(self._endings)]
        if self._matcher.is_error():
            return np.zeros_like(mask)
        return mask | self._endings if self._matcher.is_accepting() else mask

    def _step(self, phase: _Phase, token: int) -> _Phase:
        if phase is _Phase.WAITING:
            return _Phase.ACTIVE if token == self._start else phase
        ending = self._endings[token // 32] >> token % 32 & 1
        if phase is _Phase.ENDED or (ending and self._matcher.is_accepting()):
            return _Phase.ENDED
        self._consumed.append(token)
        self._matcher.consume_token(token)
        return phase

    def _rewind(self, depth: int) -> None:
        extra = len(self._consumed) - depth
        del self._consumed[depth:]
        if extra and not self._matcher.rollback(extra):
            # A draft ran into one of the parser's limits, and that must leave no trace.
            self._matcher = self._compiled.deep_copy()
            self._matcher.consume_tokens(self._consumed)
