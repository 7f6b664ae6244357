"""Has the target write the training text, on the server's own scheduler and kernels."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from longstride.errors import SetupError
from longstride.offline.engine import greedy_job
from longstride.offline.multi_step import MultiStepEngine
from longstride.prompts.encoder import PromptEncoder
from longstride.prompts.reading import ChatPrompt, PromptWarnings
from longstride.router.errors import ApiError
from longstride.router.text.model_files import ModelFiles
from longstride.scheduler.request import Request
from longstride.target_worker.engine import TargetEngine
from longstride.train.answers import Answer
from longstride.v1.job_pb2 import FINISH_ERROR

QUESTION_TOKENS, ANSWER_TOKENS = 128, 384
HELD_OUT = 64  # answers at most, and at most one in eight
SAMPLED_SHARE = 0.25  # of the answers to the target's own prompts; the rest are greedy
DOCUMENT_SHARE = 0.1  # of the target's own prompts, which quote earlier answers and so grow long
PASSES = 16  # over a user's prompts; the first is greedy


@dataclass(frozen=True)
class _Task:
    prompt: list[int]
    temperature: float
    held_out: bool = False
    is_question: bool = False  # The target writes the rest of a user's turn, not an answer.


class AnswerGenerator:
    def __init__(
        self, engine: TargetEngine, files: ModelFiles, answers: list[Answer], seed: int
    ) -> None:
        """Add to `answers`, which may hold those of an interrupted run."""
        self._engine, self.answers = MultiStepEngine(engine.verifier.config, engine), answers
        self._encoder, self._warnings = PromptEncoder(files, engine.replica), PromptWarnings()
        self._waiting: deque[ChatPrompt] = deque()
        self._random = random.Random(f"{seed} {len(answers)}")
        self._context = engine.replica.max_model_len
        self._asked, self._held_out = 0, sum(answer.held_out for answer in answers)
        self._running: dict[Request, _Task] = {}
        self.tokens = sum(len(a.tokens) - a.start for a in answers)  # Questions will count too.

    def generate(self, prompts: list[ChatPrompt] | None, is_enough: Callable[[int], bool]) -> None:
        """Run until the prompts are used up or `is_enough(answers so far)`, begun or done."""
        try:
            self._run(
                self._generated_questions() if prompts is None else self._user_prompts(prompts),
                is_enough,
            )
        finally:  # On a CPU, an interruption may find all of the work unfinished.
            for request, task in filter(_is_usable, self._running.items()):
                self._keep(request, task)
            for prompt in self._waiting:
                self._warnings.add("writing ended before the prompt's turn", prompt.location)
            self._warnings.log()

    def _run(self, tasks: Iterator[_Task], is_enough: Callable[[int], bool]) -> None:
        running = self._running
        while True:
            room = self._engine.replica.max_running_requests - len(running)
            for task in itertools.islice(tasks, room):
                self._submit(task)
            if (runs := self._engine.step()) is None:
                return
            for request, run in runs:
                self.tokens += len(run.token_ids)
                if not run.finish:
                    continue
                task = running.pop(request)
                if run.finish == FINISH_ERROR:
                    raise SetupError("the target's logits are not finite")
                if task.is_question:
                    self._submit(self._answer_to(request.tokens.tolist()))
                else:
                    self._keep(request, task)
            if is_enough(len(self.answers) + sum(map(_is_usable, running.items()))):
                return

    def _submit(self, task: _Task) -> None:
        most = min(QUESTION_TOKENS, self._context // 8) if task.is_question else ANSWER_TOKENS
        job = greedy_job(
            task.prompt,
            min(most, self._context - len(task.prompt)),
            speculation=False,
            temperature=task.temperature,
            seed=self._random.getrandbits(64),
            stop_token_ids=self._encoder.stop_ids,
        )
        self._running[self._engine.submit(job)] = task

    def _keep(self, request: Request, task: _Task) -> None:
        if request.num_tokens > len(task.prompt) + 1:
            tokens = np.array(request.tokens, np.int32)
            self.answers.append(Answer(tokens, len(task.prompt), task.temperature, task.held_out))

    def _generated_questions(self) -> Iterator[_Task]:
        """Have the target write prompts, by filling in the user's turn of its chat template."""
        opening, self._closing = self._encoder.ids_around_user_message()
        gap = self._encoder.encode_text("\n\n")
        opening = opening or self._encoder.stop_ids[:1] or gap
        while True:
            quoted: list[int] = []
            if self.answers and self._random.random() < DOCUMENT_SHARE:
                for answer in self._random.choices(self.answers, k=self._random.randint(1, 5)):
                    if not answer.held_out:
                        quoted += answer.tokens[answer.start : -1].tolist() + gap
            yield _Task(opening + quoted[: self._context * 2 // 3], temperature=1, is_question=True)

    def _answer_to(self, question: list[int]) -> _Task:
        prompt = question[:-1] + self._closing
        self._asked += 1
        held_out = self._held_out < HELD_OUT and self._asked % 8 == 2
        self._held_out += held_out
        sampled = not held_out and self._random.random() < SAMPLED_SHARE
        return _Task(prompt, float(sampled), held_out)

    def _user_prompts(self, prompts: list[ChatPrompt]) -> Iterator[_Task]:
        """Yield the user's prompts. Each is encoded late, as time may not allow them all."""
        self._waiting.extend(random.Random(0).sample(prompts, len(prompts)))
        answered = {tuple(answer.tokens[: answer.start].tolist()) for answer in self.answers}
        fitting: list[tuple[int, ...]] = []
        held: set[tuple[int, ...]] = set()
        while self._waiting:
            prompt = self._waiting.popleft()
            if not (ids := self._encode(prompt)):
                continue
            if ids in held:
                self._warnings.add("left out as a repeat of a held-out prompt", prompt.location)
                continue
            if len(held) < HELD_OUT and len(fitting) > 7 * len(held) and ids not in fitting:
                held.add(ids)
            else:
                fitting.append(ids)
            if ids not in answered:
                yield _Task(list(ids), 0, ids in held)
        for _ in range(1, PASSES):
            for ids in fitting:
                yield _Task(list(ids), self._random.uniform(0.5, 1))

    def _encode(self, prompt: ChatPrompt) -> tuple[int, ...]:
        """Return the prompt's token ids, or nothing if it is left out."""
        most = self._context * 7 // 8
        try:
            if ids := self._encoder.encode(prompt, most):
                return tuple(ids)
            self._warnings.add(f"left out for having over {most} tokens", prompt.location)
        except ApiError as error:
            self._warnings.add(f"left out as the server would refuse it ({error})", prompt.location)
        return ()


def _is_usable(item: tuple[Request, _Task]) -> bool:
    """Whether an unfinished request is an answer that is long enough to train on."""
    request, task = item
    return not task.is_question and request.num_tokens >= len(task.prompt) + 32
