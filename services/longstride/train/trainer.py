"""A training run: the target writes answers, then the drafter learns to predict them."""

import contextlib
import gc
import logging
import random
import time
from dataclasses import replace

import psutil
import torch

from longstride.config import Config
from longstride.drafters.dflash import DFlash
from longstride.drafters.eagle import Eagle3
from longstride.drafters.registry import open_draft, target_config
from longstride.errors import SetupError
from longstride.models.decoder import Decoder
from longstride.prompts.reading import read_prompts
from longstride.router.text.model_files import ModelFiles, load_model_files
from longstride.target_worker.engine import TargetEngine
from longstride.train.answers import Answer, all_tokens, pack_answers, unpack_answers
from longstride.train.blueprint import draft_config, initialise
from longstride.train.data import Teacher, batches
from longstride.train.distill import Student
from longstride.train.generation import Writer
from longstride.train.settings import Training
from longstride.train.workspace import Workspace
from longstride.worker.device import choose_device

log = logging.getLogger(__name__)

CONTEXT = 2048  # the longest training sequence
GENERATION_SHARE = 0.3  # of the minutes left once the target is loaded
MIN_ANSWERS, MIN_ANSWERS_IF_LATE = 16, 4  # Late is when writing has had twice its share.
# Progress is shown and saved that often, in a stage or in seconds.
REPORTS, MAX_REPORT_GAP = 6, 120
CLOSING_SECONDS = 3  # kept back for the last score and for writing the drafter


class Trainer:
    def __init__(self, training: Training) -> None:
        self.training = training
        self.prompts = read_prompts(training.prompts) if training.prompts else None
        self.workspace = Workspace(training)
        self._started, self._earlier = psutil.Process().create_time(), 0.0
        self._end = 60 * training.minutes - CLOSING_SECONDS
        self.answers: list[Answer] = []

    def clock(self) -> float:
        """Seconds spent on this run, over all attempts at it."""
        return self._earlier + time.time() - self._started

    def run(self) -> float:
        """Returns held-out tokens a round."""
        with self.workspace.claimed():
            written, learnt = self.workspace.load("answers"), self.workspace.load("student")
            if written:
                self.answers, self._earlier = (
                    unpack_answers(written),
                    (learnt or written)["seconds"],
                )
                log.info("resuming a run that has had %.0f s", self._earlier)
            config = self._engine_config()
            files, engine = load_model_files(config), TargetEngine(config)
            if not (written and written["complete"]):
                self._write(engine, files)
            target, requests = engine.verifier.model, engine.verifier.requests
            del engine  # Its KV pool and graphs make room for training.
            gc.collect()
            torch.cuda.empty_cache()

            model = self._new_drafter(config, target)
            teacher = Teacher(target, model.aux_layers, requests, CONTEXT)
            longest = max(self.answers[:256], key=lambda answer: len(answer.tokens))
            student = Student(model, teacher.teach([longest]), CONTEXT)
            if learnt:
                student.restore(learnt)
            score = self._study(student, teacher, learnt["done"] if learnt else 0)
            self._publish(student)
        return score

    def _engine_config(self) -> Config:
        training = self.training
        on_gpu = choose_device(training.device).type == "cuda"
        shape = target_config(Config(training.model, revision=training.revision))
        return Config(
            training.model,
            revision=training.revision,
            chat_template=training.chat_template,
            chat_template_kwargs=training.chat_template_kwargs,
            device=training.device,
            dtype="bfloat16" if on_gpu else "float32",
            speculation="off",
            max_model_len=min(CONTEXT, shape.max_positions),
            max_running_requests=1024 if on_gpu else 32,
            max_batch_tokens=8192 if on_gpu else None,
            gpu_memory_utilization=training.gpu_memory_utilization,
        )

    @torch.no_grad()
    def _write(self, engine: TargetEngine, files: ModelFiles) -> None:
        wanted = self.training.answers
        engine.verifier.warm_up()
        reported = self.clock()
        span = GENERATION_SHARE * (self._end - reported)
        deadline = reported - self._earlier + span
        writer = Writer(engine, files, self.answers, self.training.seed)

        def enough(count: int) -> bool:
            nonlocal reported
            now = self.clock()
            if now > reported + min(max(span / 3, 5), MAX_REPORT_GAP):
                log.info("%.0f s: the target has written %d tokens", now, writer.tokens)
                self._save_answers(complete=False)
                reported = self.clock()
            if wanted:
                return count >= wanted
            fewest = MIN_ANSWERS_IF_LATE if now > deadline + span else MIN_ANSWERS
            return (count >= fewest and now > deadline) or self._out_of_time()

        try:
            writer.write(self.prompts, enough)
        except KeyboardInterrupt:
            self._save_answers(complete=False)
            raise
        if not wanted:
            self._stop_if_out_of_time()
        if {answer.held_out for answer in self.answers} != {True, False}:
            raise SetupError(
                "too few answers to train on some and hold out others: give several different "
                f"prompts that the server takes, well under {engine.replica.max_model_len} tokens"
            )
        self._save_answers(complete=True)
        count, tokens = len(self.answers), sum(len(a.tokens) - a.start for a in self.answers)
        log.info("%.0f s: training on %d answers, %d tokens", self.clock(), count, tokens)

    def _out_of_time(self) -> bool:
        return not self.training.steps and self.clock() >= self._end

    def _stop_if_out_of_time(self) -> None:
        if self._out_of_time():
            self._save_answers(complete=False)  # A longer run should write more of them.
            raise SetupError(
                f"no time is left to train after {self.clock():.0f} s; raise --minutes"
            )

    def _save_answers(self, complete: bool) -> None:
        state = pack_answers(self.answers) | {"complete": complete, "seconds": self.clock()}
        self.workspace.save("answers", state)

    def _new_drafter(self, config: Config, target: Decoder) -> DFlash | Eagle3:
        """Built from its config.json by the code that will later serve it."""
        counts = torch.bincount(all_tokens(self.answers), minlength=target.config.vocab)
        self.workspace.write_config(draft_config(self.training.method, target.config, counts))
        folder = str(self.workspace.progress)
        blank = replace(config, draft=folder, speculation="auto", random_weights=True)
        draft = open_draft(replace(blank, draft_quantization="unquant"), target.config)
        assert draft and isinstance(draft.model, DFlash | Eagle3)
        torch.manual_seed(self.training.seed)
        initialise(draft.model, target, counts)
        return draft.model

    def _study(self, student: Student, teacher: Teacher, done: float) -> float:
        """Trains from `done` of the way through to the end. Returns the last score."""
        rows, shuffler = student.rows, random.Random(f"{self.training.seed} {student.steps}")
        studied = [answer for answer in self.answers if not answer.held_out]
        shuffler.shuffle(studied)
        held_out = [answer for answer in self.answers if answer.held_out][: max(rows // 512, 4)]
        exam = [teacher.teach(batch) for batch in batches(held_out, rows // 2, whole=False)]
        lessons = teacher.course(list(batches(studied, rows // 2, whole=True)), shuffler)
        begun, first = self.clock(), done
        if not student.steps:
            self._stop_if_out_of_time()

        reported, reported_at = done, begun
        try:
            while done < 1:
                loss = student.learn(next(lessons), done)
                if self.training.steps:
                    done = student.steps / self.training.steps
                else:
                    done = first + (1 - first) * (self.clock() - begun) / max(
                        self._end - begun, 1e-3
                    )
                due = done > reported + 1 / REPORTS or self.clock() > reported_at + MAX_REPORT_GAP
                if due and done < 0.95:
                    log.info(
                        "%.0f s, %.0f%%: step %d, loss %.2f, %.2f held-out tokens a round (chain)",
                        self.clock(), 100 * done, student.steps, loss, student.score(exam),
                    )  # fmt: skip
                    self._save_student(student, done)
                    reported, reported_at = done, self.clock()
            return student.score(exam)
        except KeyboardInterrupt:
            self._save_student(student, done)
            raise

    def _save_student(self, student: Student, done: float) -> None:
        self.workspace.save("student", student.state() | {"seconds": self.clock(), "done": done})

    def _publish(self, student: Student) -> None:
        try:
            self.workspace.publish(student.export())
        except (SetupError, KeyboardInterrupt):
            with contextlib.suppress(SetupError):  # The previous save then stands.
                self._save_student(student, done=1)
            raise
