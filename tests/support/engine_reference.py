"""What the engine must emit, from transformers, and a drafter that has seen the answer."""

import itertools
from types import SimpleNamespace

import regex
import torch
from llguidance import LLMatcher
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from longstride.rpc.metrics import REGISTRY
from longstride.v1.job_pb2 import FINISH_LENGTH, FINISH_STOP, Job
from longstride_kernels.sampling.noise import gumbel_reference

EOS = 1
CHARACTERS = [None, None, *map(chr, range(33, 125)), " ", "\n"]  # of the tiny tokenizer
_PATTERNS = {}


def grammar(pattern):
    """For a Job. The reference follows the same pattern with the `regex` package."""
    compiled = LLMatcher.grammar_from_regex(pattern)
    _PATTERNS[compiled] = regex.compile(pattern)
    return compiled


def prompt(seed, length=9):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, len(CHARACTERS), (length,), generator=generator).tolist()


def spell(tokens):
    return "".join(CHARACTERS[token] or "" for token in tokens)


def _allowed(job, output):
    """Whether the grammar lets each token follow `output`. An ended text can only end again."""
    if job.HasField("grammar_start_token"):
        if job.grammar_start_token not in output:
            return [True] * len(CHARACTERS)
        output = output[output.index(job.grammar_start_token) + 1 :]
    pattern, text = _PATTERNS[job.grammar], spell(output)
    allowed = [
        bool(EOS not in output and character and pattern.fullmatch(text + character, partial=True))
        for character in CHARACTERS
    ]
    for token in (EOS, *job.stop_token_ids):
        allowed[token] |= bool(pattern.fullmatch(text))
    return allowed


def adjust(job, output, logits):
    """The scores whose softmax the next token is drawn from, or whose best a greedy job takes."""
    logits = logits.clone()
    if job.grammar:
        logits[~torch.tensor(_allowed(job, output))] = -torch.inf
    for token, amount in job.logit_bias.items():
        logits[token] += amount
    if len(output) < job.min_tokens:
        logits[list(job.stop_token_ids)] = -torch.inf
    history = torch.tensor([[*job.prompt, *output]])
    logits = RepetitionPenaltyLogitsProcessor(job.repetition_penalty)(history, logits[None])
    for token in set(output):
        logits[0, token] -= job.frequency_penalty * output.count(token) + job.presence_penalty
    if job.temperature:
        logits = logits / job.temperature
        logits = TopKLogitsWarper(job.top_k or logits.shape[1])(history, logits)
        logits = TopPLogitsWarper(job.top_p)(history, logits)
        logits = MinPLogitsWarper(job.min_p)(history, logits)
    return logits[0]


def noise(job, position, vocab):
    """The one thing taken from the engine. The tests of frequencies do without it."""
    halves = torch.tensor([[job.seed % 2**32], [job.seed >> 32]]).int()
    seeds = SimpleNamespace(seed_low=halves[0], seed_high=halves[1])
    return gumbel_reference(seeds, 0, position, torch.arange(vocab))


class Reference:
    def __init__(self, model):
        self.model, self._answers = model, {}

    @torch.no_grad()
    def _generate(self, job):
        output = []
        while True:
            logits = self.model(torch.tensor([[*job.prompt, *output]])).logits[0, -1]
            scores = adjust(job, output, logits)
            if job.temperature:
                scores += noise(job, len(job.prompt) + len(output), len(scores))
            output.append(int(scores.argmax()))
            yield output[-1]

    def unending(self, job, count):
        """The first tokens of the answer, going on past stop tokens and max_tokens."""
        plain = Job.FromString(job.SerializeToString())
        for name in "max_tokens", "speculation", "logprobs", "prompt_logprobs", "prediction":
            plain.ClearField(name)
        key = plain.SerializeToString(deterministic=True)
        tokens, more = self._answers.setdefault(key, ([], self._generate(plain)))
        tokens += itertools.islice(more, max(count - len(tokens), 0))
        return tokens[:count]

    def answer(self, job):
        for count in range(1, job.max_tokens + 1):
            if (tokens := self.unending(job, count))[-1] in job.stop_token_ids:
                return tokens, FINISH_STOP
        return tokens, FINISH_LENGTH

    @torch.no_grad()
    def logprobs(self, tokens):
        """Row i is for the token after tokens[i]."""
        return self.model(torch.tensor([tokens])).logits[0].log_softmax(1)

    def check(self, *outcomes):
        for outcome in outcomes:
            job = outcome.request.job
            assert (outcome.tokens, outcome.finish) == self.answer(job)
            expected = self.logprobs([*job.prompt, *outcome.tokens])
            last = len(job.prompt) - 1
            scores = [score for run in outcome.runs for score in run.scores]
            tokens = outcome.tokens if job.HasField("logprobs") else []
            _check_scores(scores, tokens, expected[last:], job.logprobs)
            scores = [score for run in outcome.runs for score in run.prompt_scores]
            tokens = job.prompt[1:] if job.HasField("prompt_logprobs") else []
            _check_scores(scores, tokens, expected, job.prompt_logprobs)


def _check_scores(scores, tokens, expected, alternatives):
    assert len(scores) == len(tokens)
    for score, token, row in zip(scores, tokens, expected, strict=False):
        best = row.topk(alternatives).values
        reported = torch.tensor([score.logprob, *score.top_logprobs, *score.top_logprobs])
        wanted = torch.cat([row[token, None], best, row[list(score.top_token_ids)]])
        torch.testing.assert_close(reported, wanted, atol=1e-3, rtol=0)


def other(token):
    return (token + 1) % len(CHARACTERS)


def right_for(k):
    """A chain whose first k tokens are right. After a wrong one, it goes on as if it were not."""
    return lambda truth: [
        (other(token) if depth == k else token, depth) for depth, token in enumerate(truth[: k + 3])
    ]


def skipping_first_branches(truth):
    """Four right tokens. Each comes after a wrong sibling that has the next right one as child."""
    nodes, parent = [], 0
    for depth in range(4):
        nodes += [(other(truth[depth]), parent), (truth[depth + 1], len(nodes) + 1)]
        nodes.append((truth[depth], parent))
        parent = len(nodes)
    return nodes


def script(rig, reference, tree):
    """Replaces each proposal by `tree`: (token, parent) for each node after the root, or a
    function that gives them for the true next tokens."""
    future_map, proposals = rig.proposer.future_map, rig.proposer.exchange.proposals

    def tamper(round):
        for index, entry in enumerate(round.entries[: round.num_trees]):
            job, known = future_map.jobs[entry.future_index], future_map.requests.num_tokens
            emitted = int(known[entry.future_index]) - len(job.prompt)
            nodes = tree(reference.unending(job, emitted + 8)[emitted:]) if callable(tree) else tree
            nodes = nodes[: entry.max_drafts]
            table = torch.tensor(nodes, dtype=torch.int32).view(-1, 2)
            proposals.tokens[index, 1 : len(nodes) + 1] = table[:, 0]
            proposals.parents[index, 1 : len(nodes) + 1] = table[:, 1]
            proposals.num_drafts[index] = len(nodes)

    rig.tamper = tamper
    return rig


def run_lengths(outcome):
    """Of the rounds after the prefill."""
    return [len(run.token_ids) for run in outcome.runs if run.token_ids][1:]


def counted(name):
    return REGISTRY.get_sample_value(f"longstride_{name}_total")
