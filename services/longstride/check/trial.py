"""Decodes the built-in prompts as a chain, as a tree and plainly.

They share one process, so the target is loaded only once.
"""

import itertools
import time
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from longstride.config import Config
from longstride.drafters.base import Drafter
from longstride.drafters.registry import open_drafter
from longstride.errors import SetupError
from longstride.offline.engine import OfflineEngine, greedy_job
from longstride.prompts.encoder import PromptEncoder
from longstride.prompts.reading import read_prompts
from longstride.router.errors import ApiError
from longstride.router.text.model_files import load_model_files
from longstride.target_worker.engine import TargetEngine
from longstride.v1.job_pb2 import FINISH_ERROR, Job, Replica, Score
from longstride.worker.device import choose_device

ANSWER_TOKENS = 128
RIVALS = 20  # tokens scored at each position of plain decoding; in a flat spot, many nearly tie
MIN_ROUNDS = 8  # of each way of decoding, however slow they are


@dataclass
class Answer:
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    runs: list[int] = field(default_factory=list)  # the tokens of each round after the prefill
    scores: list[Score] = field(default_factory=list)


@dataclass(frozen=True)
class Decoding:
    nodes: int
    answers: list[Answer]
    faults: int  # trees lost to NaN or infinite draft logits

    @property
    def runs(self) -> list[int]:
        return [run for answer in self.answers for run in answer.runs]

    @property
    def tokens_per_round(self) -> float:
        return sum(self.runs) / len(self.runs)


@dataclass(frozen=True)
class Trial:
    config: Config
    replica: Replica
    drafter: Drafter
    has_template: bool
    tree: Decoding
    chain: Decoding
    plain: Decoding


@torch.no_grad()
def run_trial(settings: dict[str, Any], seconds: float) -> Trial:
    """Decode for about `seconds` at most. `settings` are fields of Config."""
    on_gpu = choose_device(Config(**settings).device).type == "cuda"
    users = 8 if on_gpu else 2
    sizes = {"max_running_requests": users, "kv_tokens": 512 * users, "max_batch_tokens": 512}
    settings = sizes | settings
    config = Config(**settings)
    nodes = config.speculative_num_draft_tokens or (64 if on_gpu else 16)
    config = replace(
        config, no_suffix=True, speculative_num_draft_tokens=nodes, disable_overlap_schedule=True
    )
    files, engine = load_model_files(config), TargetEngine(config)
    drafter = open_drafter(config, engine.verifier.model.config, engine.device)
    assert drafter
    engine.verifier.warm_up()

    context, encoder = engine.replica.max_model_len, PromptEncoder(files, engine.replica)
    jobs = [
        greedy_job(
            prompt, min(ANSWER_TOKENS, context - len(prompt)), stop_token_ids=encoder.stop_ids
        )
        for prompt in _prompts(encoder, context * 3 // 4)
    ]
    if not jobs:
        raise SetupError(f"no built-in prompt fits a context of {context} tokens")
    length = min(drafter.limits(on_gpu).depth + 1, nodes)
    narrow = replace(config, speculative_eagle_topk=1, speculative_num_draft_tokens=length)
    chain = _decode(engine, narrow, jobs, seconds / 4)
    if not chain.runs:
        raise SetupError("the model ends every answer at once; is its chat template right?")

    # The other two repeat the text that the chain had time for.
    text = [(answer.prompt, len(answer.tokens)) for answer in chain.answers]
    tree = _decode(engine, config, [greedy_job(*answer) for answer in text], seconds * 3 / 8)
    jobs = [greedy_job(*answer, speculation=False, logprobs=RIVALS) for answer in text]
    plain = _decode(engine, replace(config, speculation="off"), jobs, seconds * 3 / 8)
    return Trial(config, engine.replica, drafter, files.template is not None, tree, chain, plain)


def _prompts(encoder: PromptEncoder, most: int) -> list[list[int]]:
    """Return the prompts of at most `most` tokens, with their categories interleaved."""
    categories = itertools.groupby(read_prompts(None), lambda prompt: prompt.category)
    turns = itertools.zip_longest(*(list(prompts) for _, prompts in categories))
    try:
        encoded = [encoder.encode(prompt, most) for turn in turns for prompt in turn if prompt]
    except ApiError as error:
        raise SetupError(f"cannot use a built-in prompt: {error}") from error
    return [ids for ids in encoded if ids]


def _decode(target: TargetEngine, config: Config, jobs: list[Job], seconds: float) -> Decoding:
    """Run the jobs until they end or the time is up. Return the answers that were begun."""
    engine = OfflineEngine(config, target)
    answers = {engine.submit(job): Answer(list(job.prompt)) for job in jobs}
    deadline = time.monotonic() + seconds
    for rounds, runs in enumerate(iter(engine.step, None), 1):
        for request, run in runs:
            if run.finish == FINISH_ERROR:
                raise SetupError(f"the target cannot answer a prompt: {run.error}")
            answer = answers[request]
            if answer.tokens:
                answer.runs.append(len(run.token_ids))
            answer.tokens += run.token_ids
            answer.scores += run.scores
        if rounds >= MIN_ROUNDS and time.monotonic() > deadline:
            break
    begun = [answer for answer in answers.values() if answer.tokens]
    faults = int(engine.proposer.num_faults) if engine.proposer else 0
    return Decoding(config.speculative_num_draft_tokens or 1, begun, faults)
