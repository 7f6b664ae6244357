"""What a trial shows, and the likely causes when that is bad."""

from collections import Counter
from dataclasses import dataclass
from pathlib import PurePath

from longstride.check.trial import Answer, Trial

# The gap in logprob within which rounding can swap two tokens.
NEAR_TIE = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.3}
# Steps amplify rounding: those of FP8 activations on a GPU, and the choice of experts in 16 bits.
AMPLIFIED_TIE = 4.0
# Tokens a round as a tree. Below the first, drafting costs more than it saves.
USELESS, WEAK = 1.25, 2.0


@dataclass(frozen=True)
class Findings:
    facts: dict[str, str]
    causes: list[str]
    verdict: str
    works: bool


def examine(trial: Trial) -> Findings:
    tree, chain, drafter = trial.tree, trial.chain, trial.drafter
    gaps = [
        _gap(answer, plain)
        for decoding in (tree, chain)
        for answer, plain in zip(decoding.answers, trial.plain.answers, strict=False)
    ]
    differences = [gap for gap in gaps if gap is not None]
    target, dtype = drafter.target, trial.replica.dtype
    quantizes_inputs = target.quantization and trial.replica.device_type == "cuda"
    amplified = quantizes_inputs or (target.has_experts and dtype != "float32")
    ties = sum(gap <= (AMPLIFIED_TIE if amplified else NEAR_TIE[dtype]) for gap in differences)
    wrong, faults = len(differences) - ties, tree.faults + chain.faults
    first = sum(run > 1 for run in chain.runs) / len(chain.runs)
    tokens = Counter(token for answer in tree.answers for token in answer.tokens)
    chance = max(tokens.values()) / tokens.total()
    numbers = f"{dtype} with {target.quantization.scheme} weights" if target.quantization else dtype
    quantized = ", quantized to FP8" if drafter.quantized else ""

    facts = {
        "drafter": f"{drafter.method}, in the {drafter.checkpoint.layout} layout{quantized}",
        "aux layers": f"the states entering layers {list(drafter.aux_layers)}"
        if drafter.aux_layers
        else "none",
        "device": f"{trial.replica.device_name}, {numbers}",
        "text": f"{tokens.total()} greedy tokens for {len(tree.answers)} built-in prompts",
        "chain": f"{chain.tokens_per_round:.2f} tokens a round with {chain.nodes} nodes",
        "tree": f"{tree.tokens_per_round:.2f} tokens a round with {tree.nodes} nodes",
        "first depth": f"{first:.0%} right; always guessing the commonest token gets {chance:.0%}",
        "agreement": f"{len(gaps) - len(differences)} of {len(gaps)} answers equal plain decoding; "
        f"{ties} part at a near-tie, {wrong} elsewhere",
    }
    weak, causes = tree.tokens_per_round < WEAK, []
    guessing = weak and first <= chance + 0.03
    if wrong:
        causes.append("Speculation changed the output. No drafter can: this is a Longstride bug.")
    if faults:
        advice = "try --dtype bfloat16" if trial.replica.dtype == "float16" else "check its weights"
        causes.append(f"The drafter's logits were NaN or infinite for {faults} trees: {advice}.")
    elif weak:
        causes += _why_seldom_accepted(trial, guessing)

    if wrong or faults or guessing or tree.tokens_per_round < USELESS:
        return Findings(facts, causes, "This pair does not work.", works=False)
    verdict = "This pair works, but gains little." if causes else "This pair works."
    return Findings(facts, causes, verdict, works=True)


def _gap(answer: Answer, plain: Answer) -> float | None:
    """Return the gap in logprob at the first token that differs from plain decoding, if any."""
    for token, expected, score in zip(answer.tokens, plain.tokens, plain.scores, strict=False):
        if token != expected:
            rivals = dict(zip(score.top_token_ids, score.top_logprobs, strict=True))
            return score.logprob - rivals.get(token, float("-inf"))
    return None


def _why_seldom_accepted(trial: Trial, guessing: bool) -> list[str]:
    causes, config = [], trial.config
    made_for = _declared_target(trial)
    if made_for and PurePath(made_for).name.lower() not in config.model.lower().split("/"):
        causes.append(f"Its config says that it was trained for {made_for!r}.")
    if not trial.has_template:
        causes.append(
            "The model has no chat template, and most drafters learn from chats: use the "
            "instruct model, or give --chat-template."
        )
    if guessing:
        wrong_layers = "its config names the wrong layers, " if trial.drafter.aux_layers else ""
        causes.append(
            f"The first depth is no better than chance: {wrong_layers}it is untrained, or it was "
            "made for another model of this shape, such as the base in place of the instruct "
            "model."
        )
    else:
        causes.append(
            "It predicts this model, but weakly: it learnt from another fine-tune, from other "
            "text or too briefly. `longstride train` makes a drafter for this model."
        )
    return causes


def _declared_target(trial: Trial) -> str | None:
    """Return the model that the drafter's config says it was trained for, if it says."""
    config = trial.drafter.checkpoint.raw
    try:
        name = config["speculators_config"]["verifier"]["name_or_path"]
    except (KeyError, TypeError):
        name = config.get("base_model_name_or_path")
    return name if isinstance(name, str) else None
