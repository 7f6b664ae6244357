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
from longstride.drafters.base import TrainableDrafter
from longstride.drafters.registry import open_drafter, target_config, trainable_drafters
from longstride.errors import SetupError
from longstride.models.decoder import Decoder
from longstride.prompts.reading import read_prompts
from longstride.router.text.model_files import ModelFiles, load_model_files
from longstride.target_worker.engine import TargetEngine
from longstride.train.answers import Answer, all_tokens, pack_answers, unpack_answers
from longstride.train.data import Teacher, group_by_length
from longstride.train.distill import Student
from longstride.train.generation import AnswerGenerator
from longstride.train.settings import Training
from longstride.train.workspace import Workspace
from longstride.worker.device import choose_device

log = logging.getLogger(__name__)

CONTEXT = 2048  # the longest training sequence
GENERATION_SHARE = 0.3  # of the minutes left once the target is loaded
MIN_ANSWERS, MIN_ANSWERS_IF_LATE = 16, 4  # Late is when writing has had twice its share.
# Progress is shown and saved this many times in a stage, and at least this often in seconds.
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
        """Return the seconds spent on this run, over all attempts at it."""
        return self._earlier + time.time() - self._started

    def run(self) -> float:
        """Train and write the drafter. Return its tokens a round on held-out answers."""
        with self.workspace.claimed():
            saved_answers, saved_student = (
                self.workspace.load("answers"),
                self.workspace.load("student"),
            )
            if saved_answers:
                self.answers, self._earlier = (
                    unpack_answers(saved_answers),
                    (saved_student or saved_answers)["seconds"],
                )
                log.info("resuming a run that has had %.0f s", self._earlier)
            config = self._engine_config()
            files, engine = load_model_files(config), TargetEngine(config)
            if not (saved_answers and saved_answers["complete"]):
                self._generate_answers(engine, files)
            target, requests = engine.verifier.model, engine.verifier.requests
            del engine  # Its KV pool and graphs make room for training.
            gc.collect()
            torch.cuda.empty_cache()

            drafter = self._new_drafter(config, target)
            teacher = Teacher(target, drafter.aux_layers, requests, CONTEXT)
            longest = max(self.answers[:256], key=lambda answer: len(answer.tokens))
            student = Student(drafter, teacher.make_batch([longest]), CONTEXT)
            if saved_student:
                student.load_state_dict(saved_student)
            score = self._train(student, teacher, saved_student["done"] if saved_student else 0)
            self._publish(student)
        return score

    def _engine_config(self) -> Config:
        training = self.training
        on_gpu = choose_device(training.device).type == "cuda"
        target = target_config(Config(training.model, revision=training.revision))
        return Config(
            training.model,
            revision=training.revision,
            chat_template=training.chat_template,
            chat_template_kwargs=training.chat_template_kwargs,
            device=training.device,
            dtype="bfloat16" if on_gpu else "float32",
            speculation="off",
            max_model_len=min(CONTEXT, target.max_positions),
            # Each request of a hybrid holds a state, so the memory plan says how many fit.
            max_running_requests=None if target.is_hybrid else 1024 if on_gpu else 32,
            max_batch_tokens=8192 if on_gpu else None,
            gpu_memory_utilization=training.gpu_memory_utilization,
        )

    @torch.no_grad()
    def _generate_answers(self, engine: TargetEngine, files: ModelFiles) -> None:
        wanted = self.training.answers
        engine.verifier.warm_up()
        reported = self.clock()
        span = GENERATION_SHARE * (self._end - reported)
        deadline = reported - self._earlier + span
        generator = AnswerGenerator(engine, files, self.answers, self.training.seed)

        def is_enough(count: int) -> bool:
            nonlocal reported
            now = self.clock()
            if now > reported + min(max(span / 3, 5), MAX_REPORT_GAP):
                log.info("%.0f s: the target has written %d tokens", now, generator.tokens)
                self._save_answers(complete=False)
                reported = self.clock()
            if wanted:
                return count >= wanted
            fewest = MIN_ANSWERS_IF_LATE if now > deadline + span else MIN_ANSWERS
            return (count >= fewest and now > deadline) or self._out_of_time()

        try:
            generator.generate(self.prompts, is_enough)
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

    def _new_drafter(self, config: Config, target: Decoder) -> TrainableDrafter:
        """Write a config.json, and build the drafter from it by the code that will serve it."""
        counts = torch.bincount(all_tokens(self.answers), minlength=target.config.vocab_size)
        method = trainable_drafters()[self.training.method]
        self.workspace.write_config(method.new_config(target.config, counts))
        folder = str(self.workspace.progress)
        blank = replace(config, draft=folder, speculation="auto", random_weights=True)
        drafter = open_drafter(replace(blank, draft_quantization="unquant"), target.config)
        assert isinstance(drafter, method)
        torch.manual_seed(self.training.seed)
        drafter.init_weights(target, counts)
        return drafter

    def _train(self, student: Student, teacher: Teacher, progress: float) -> float:
        """Train from `progress` of the way through to the end. Return the last score."""
        predictions, shuffler = (
            student.predictions_per_step,
            random.Random(f"{self.training.seed} {student.steps}"),
        )
        train_answers = [answer for answer in self.answers if not answer.held_out]
        shuffler.shuffle(train_answers)
        held_out = [answer for answer in self.answers if answer.held_out][
            : max(predictions // 512, 4)
        ]
        eval_batches = [
            teacher.make_batch(batch)
            for batch in group_by_length(held_out, predictions // 2, fill=False)
        ]
        train_batches = teacher.epochs(
            list(group_by_length(train_answers, predictions // 2, fill=True)), shuffler
        )
        begun, first = self.clock(), progress
        if not student.steps:
            self._stop_if_out_of_time()

        reported, reported_at = progress, begun
        try:
            while progress < 1:
                loss = student.step(next(train_batches), progress)
                if self.training.steps:
                    progress = student.steps / self.training.steps
                else:
                    progress = first + (1 - first) * (self.clock() - begun) / max(
                        self._end - begun, 1e-3
                    )
                due = (
                    progress > reported + 1 / REPORTS or self.clock() > reported_at + MAX_REPORT_GAP
                )
                if due and progress < 0.95:
                    log.info(
                        "%.0f s, %.0f%%: step %d, loss %.2f, %.2f held-out tokens a round (chain)",
                        self.clock(), 100 * progress, student.steps, loss,
                        student.evaluate(eval_batches),
                    )  # fmt: skip
                    self._save_student(student, progress)
                    reported, reported_at = progress, self.clock()
            return student.evaluate(eval_batches)
        except KeyboardInterrupt:
            self._save_student(student, progress)
            raise

    def _save_student(self, student: Student, progress: float) -> None:
        self.workspace.save(
            "student", student.state_dict() | {"seconds": self.clock(), "done": progress}
        )

    def _publish(self, student: Student) -> None:
        try:
            self.workspace.publish(student.export())
        except (SetupError, KeyboardInterrupt):
            with contextlib.suppress(SetupError):  # The previous save then stands.
                self._save_student(student, progress=1)
            raise
