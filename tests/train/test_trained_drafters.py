"""A tiny drafter of each kind, trained once, against the server and the oracle packages."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from longstride.drafters.eagle3 import Eagle3
from longstride.drafters.registry import trainable_drafters
from longstride.layers.rotary import RopeTables
from longstride.train.settings import METHODS
from tests.support.draft_oracles import selected
from tests.support.rig import Rig, job
from tests.support.tiny_models import HIDDEN, VOCAB
from tests.train.learnable_target import trainer, write_learnable

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = {"dflash": 70, "dflash2": 40, "dspark": 40, "eagle3": 60}
PROMPT = [0, *range(40, 60), 1, 0]


@dataclass
class Trained:
    method: str
    target: Path
    reference: torch.nn.Module  # the target, in transformers
    folder: Path
    score: float
    exam: list

    @property
    def config(self):
        return json.loads((self.folder / "config.json").read_text())

    @property
    def depth(self):
        block = self.config.get("block_size", 0)
        return {"dspark": block, "eagle3": Eagle3.eval_depth}.get(self.method, block - 1)

    def chain(self, folder=None, **options):
        sizes = {"speculative_num_steps": self.depth, "speculative_eagle_topk": 1}
        sizes["speculative_num_draft_tokens"] = self.depth + 1
        return Rig(self.target, folder or self.folder, no_suffix=True, **sizes | options)

    def tokens_per_round(self, rig):
        jobs = [job(a.tokens[: a.start].tolist(), len(a.tokens) - a.start) for a in self.exam]
        outcomes = rig.run(*jobs)
        for outcome, answer in zip(outcomes, self.exam, strict=True):
            assert outcome.tokens == answer.tokens[answer.start :].tolist()
        runs = [len(run.token_ids) for outcome in outcomes for run in outcome.runs[1:]]
        return sum(runs) / len(runs)

    def features(self, tokens, aux_layers):
        states = self.reference(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return torch.cat([states[aux_layer] for aux_layer in aux_layers], -1)


@pytest.fixture(scope="module", params=METHODS)
def trained(request, tmp_path_factory):
    method, folder = request.param, tmp_path_factory.mktemp("trained")
    reference = write_learnable(folder / "target")
    run = trainer(folder / "target", folder / "draft", method, answers=48, steps=STEPS[method])
    score = run.run()
    exam = [answer for answer in run.answers if answer.held_out][:4]
    return Trained(method, folder / "target", reference, folder / "draft", score, exam)


@pytest.fixture(scope="module")
def served(trained):
    """The drafter, the tokens up to a root, the chain drafted there and its logits."""
    rig, rows, rounds = trained.chain(), [], []
    drafter, top_tokens = rig.proposer.drafter, rig.proposer.drafter.runner.top_tokens

    def record(logits, *where):
        rows.append(logits[0].clone())
        return top_tokens(logits, *where)

    def close_round(round):
        if rows:
            requests, slot = rig.proposer.requests, round.entries[0].future_index
            tokens = requests.tokens[slot, : requests.num_tokens[slot]].tolist()
            logits = torch.cat(rows)
            if trained.method == "dflash2":
                logits = with_selector(logits, rig.proposer.lattice)
            rounds.append((tokens, logits))
            rows.clear()

    drafter.runner.top_tokens, rig.tamper = record, close_round
    rig.run(job(PROMPT, 40))
    tokens, logits = rounds[1]  # By then it has seen a tree's states as well as a prompt's.
    best, vocabulary = logits.argmax(-1), drafter.token_map
    assert len(logits) == trained.depth
    return (
        drafter,
        tokens,
        (best if vocabulary is None else vocabulary[best]).tolist(),
        logits,
    )


def with_selector(logits, lattice):
    """Return log-probabilities in which the candidates score as they do along the best chain."""
    logprobs, state = logits.log_softmax(-1), 0
    for row in logprobs:
        row[lattice.tokens[0, state]] = lattice.scores[0, state]
        state = lattice.successors[0, state, 0]
    return logprobs


def test_the_command_offers_every_trainable_drafter():
    assert sorted(METHODS) == sorted(trainable_drafters())


def test_the_served_chain_is_accepted_as_the_trainer_says(trained, tmp_path):
    served = trained.tokens_per_round(trained.chain())
    assert served == pytest.approx(trained.score, rel=0.1)  # The export rounds to bfloat16.

    trainer(trained.target, tmp_path, trained.method).run()
    untrained = trained.tokens_per_round(trained.chain(tmp_path))
    assert served > untrained + 2


@torch.no_grad()
def test_unrolling_gives_the_served_logits_at_every_depth(trained, served):
    drafter, tokens, chain, logits = served
    root, whole = len(tokens) - 1, tokens + chain
    # Neither other roots, another sequence nor the target's later states may show through.
    features = trained.features(whole, drafter.aux_layers)
    features[:, root:] = 100
    unrolled = drafter.unroll(
        RopeTables(128, torch.device("cpu")),
        torch.tensor([whole[::-1], whole]),
        torch.cat([features.flip(1), features]),
        torch.tensor([[3, 4, 5], [root - 2, root, root + 1]]),
        trained.depth,
    )
    torch.testing.assert_close(unrolled[1, 1], logits, atol=1e-3, rtol=1e-4)


def load(model_class, folder, may_lack=()):
    model, report = model_class.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert set(report["missing_keys"]) == set(may_lack)
    assert not report["unexpected_keys"] and not report["mismatched_keys"]
    return model.eval()


def block_states(trained, model, tokens):
    block = [tokens[-1]] + [model.mask_token_id] * (model.block_size - 1)
    return model(
        position_ids=torch.arange(len(tokens) - 1 + len(block))[None],
        noise_embedding=trained.reference.model.embed_tokens(torch.tensor([block])),
        target_hidden=trained.features(tokens[:-1], [i + 1 for i in model.target_layer_ids]),
    )


def dflash_logits(trained, tokens, chain):
    from dflash.model import DFlashDraftModel
    from specforge.modeling.draft.dflash import DFlashDraftModel as SpecForgeDFlash

    for model_class in DFlashDraftModel, SpecForgeDFlash:
        states = block_states(trained, load(model_class, trained.folder), tokens)
        yield trained.reference.lm_head(states)[0, 1:]


def dflash2_logits(trained, tokens, chain):
    from dflash.model import DFlash2DraftModel

    model, head = load(DFlash2DraftModel, trained.folder), trained.reference.lm_head
    states = block_states(trained, model, tokens)[:, 1:]
    assert model.propose(states, torch.tensor(tokens[-1:]), head, 0)[0].tolist() == [chain]
    logprobs = head(states)[0].log_softmax(-1)
    for depth, parent in enumerate([tokens[-1], *chain[:-1]]):
        row = logprobs[depth]
        candidates, scores = selected(model, states[:, depth, None], row, parent)
        row[candidates] = scores
    yield logprobs


def dspark_logits(trained, tokens, chain):
    from specforge.modeling.draft.dspark import DSparkDraftModel

    model = load(DSparkDraftModel, trained.folder)
    states = block_states(trained, model, tokens)[None]
    previous = torch.tensor([[[tokens[-1], *chain[:-1]]]])
    logits = trained.reference.lm_head(states)
    yield model.apply_logits_head(logits, prev_token_ids=previous, hidden_states=states)[0, 0]


def eagle3_logits(trained, tokens, chain):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    # SpecForge's own checkpoints leave the embedding out too, and it takes the target's.
    loaded = load(LlamaForCausalLMEagle3, trained.folder, may_lack=["embed_tokens.weight"])
    model = LlamaForCausalLMEagle3(loaded.config)  # from_pretrained leaves its RoPE tables unset.
    model.load_state_dict(loaded.state_dict())
    model.embed_tokens.weight.data = trained.reference.model.embed_tokens.weight.data
    assert model.t2d.nonzero().flatten().equal(model.d2t + torch.arange(len(model.d2t)))
    aux_layers = [i + 1 for i in model.config.eagle_config["eagle_aux_hidden_state_layer_ids"]]
    states, ids = model.project_hidden_states(trained.features(tokens[:-1], aux_layers)), tokens[1:]
    for token in chain:
        embedded, positions = model.embed_input_ids(torch.tensor([ids])), torch.arange(len(ids))
        last = model.backbone(embedded, states, None, None, positions[None])[:, -1:]
        states, ids = torch.cat([states, last], 1), [*ids, token]
    yield model.compute_logits(states[0, -len(chain) :])


@torch.no_grad()
def test_the_oracles_load_it_and_give_the_served_logits(trained, served):
    _, tokens, chain, logits = served
    oracles = {"dflash": dflash_logits, "dflash2": dflash2_logits}
    oracles |= {"dspark": dspark_logits, "eagle3": eagle3_logits}
    with torch.compiler.set_stance("force_eager"):
        for expected in oracles[trained.method](trained, tokens, chain):
            torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-4)


# What `train` has written for the tiny target. Users keep such files, so a later layout is added
# beside these, and they must go on opening with the same meaning.
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "hidden_act": "silu",
    "attention_bias": False,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
BLOCK = {"mask_token_id": 95, "target_layer_ids": [1, 2]}
MARKOV = {"projector_type": "dspark", "markov_rank": 8, "attention_mode": "gqa"}
SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 16}
DFLASH = COMMON | {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "layer_types": ["full_attention"] * 2,
    "num_target_layers": 5,
    "block_size": 16,
    "dflash_config": BLOCK,
}
CONFIGS = {
    "dflash": DFLASH,
    "dflash2": DFLASH | {"architectures": ["DFlash2DraftModel"], "dflash_config": BLOCK | SELECTOR},
    "dspark": DFLASH | {"architectures": ["DSparkDraftModel"], "dflash_config": BLOCK | MARKOV},
    "eagle3": COMMON
    | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": 84,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 0]},
    },
}


def weight_shapes(method):
    width = 2 * HIDDEN if method == "eagle3" else HIDDEN
    layer = {"input_layernorm": [32], "post_attention_layernorm": [32], "mlp.down_proj": [32, 48]}
    layer |= {"mlp.gate_proj": [48, 32], "mlp.up_proj": [48, 32], "self_attn.o_proj": [32, 32]}
    layer |= {f"self_attn.{x}_proj": [32 if x == "q" else 16, width] for x in "qkv"}
    if method == "eagle3":
        shapes = {f"midlayer.{key}": size for key, size in (layer | {"hidden_norm": [32]}).items()}
        return shapes | {"fc": [32, 96], "norm": [32], "lm_head": [84, 32]}
    layer |= {"self_attn.q_norm": [8], "self_attn.k_norm": [8]}
    shapes = {f"layers.{index}.{key}": size for index in (0, 1) for key, size in layer.items()}
    shapes |= {"fc": [32, 64], "hidden_norm": [32], "norm": [32]}
    markov = {f"markov_head.markov_w{index}": [VOCAB, 8] for index in (1, 2)}
    return shapes | markov if method == "dspark" else shapes


def pinned_tensors(method):
    shapes = weight_shapes(method).items()
    tensors = {f"{key}.weight": torch.ones(size, dtype=torch.bfloat16) for key, size in shapes}
    if method == "dflash2":
        added = {f"candidate_selector.{x}cessor_codebook": [VOCAB, 8] for x in ("prede", "suc")}
        added["candidate_selector.hidden_projection.weight"] = [8, 32]
        for conv in (f"layers.{index}.{x}_conv" for index in (0, 1) for x in ("attention", "mlp")):
            added[f"{conv}.base_kernel"] = [2, 2, 32]
            added[f"{conv}.kernel_projection.weight"] = [8, 32]
        tensors |= {key: torch.ones(size, dtype=torch.bfloat16) for key, size in added.items()}
    vocabulary = {"d2t": torch.zeros(84, dtype=torch.int64), "t2d": torch.arange(VOCAB) < 84}
    return tensors | vocabulary if method == "eagle3" else tensors


def test_the_written_layout_is_the_pinned_one(trained):
    def outline(config):
        fixed = ("architectures", "model_type", "projector_type", "dtype")
        return {
            key: outline(value) if isinstance(value, dict) else key in fixed and value
            for key, value in config.items()
        }

    def kinds(tensors):
        return {key: (tensor.dtype, tensor.dim()) for key, tensor in tensors.items()}

    assert {path.name for path in trained.folder.iterdir()} == {"config.json", "model.safetensors"}
    assert outline(trained.config) == outline(CONFIGS[trained.method])
    written = load_file(trained.folder / "model.safetensors")
    assert kinds(written) == kinds(pinned_tensors(trained.method))


def test_the_pinned_layout_opens(trained, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[trained.method]))
    save_file(pinned_tensors(trained.method), tmp_path / "model.safetensors")
    drafter = Rig(trained.target, tmp_path).proposer.drafter
    meant = {"dflash": ((2, 3), 15), "dspark": ((2, 3), 16), "eagle3": ((2, 3, 1), None)}
    meant["dflash2"] = meant["dflash"]
    assert (drafter.model.aux_layers, getattr(drafter.model, "depth", None)) == meant[
        trained.method
    ]
