"""Random drafters that the oracle packages build, save and run.

Each writer returns `logits(tokens, path)`: the oracle's logits over the target's vocabulary for the
token after `path`, which are draft tokens that follow the root `tokens[-1]`.
"""

import json
from types import SimpleNamespace
from unittest.mock import patch

import torch
from transformers import AutoConfig

from tests.support.tiny_models import HIDDEN, TINY_CONFIG, VOCAB, randomize, write_target

TARGET_LAYERS = 8  # Enough for the default aux_layers to differ from each other.
HOT = torch.randperm(VOCAB, generator=torch.Generator().manual_seed(0))[:40].sort().values
MASK, BLOCK = 2, 5
# Unlike the target's, and shorter than the prompts.
POSITIONS = {"rope_theta": 300.0, "max_position_embeddings": 16}


def layer_config(family, layers, **settings):
    shape = TINY_CONFIG | POSITIONS | {"num_hidden_layers": layers, "rms_norm_eps": 1e-2}
    return AutoConfig.for_model(family, **shape | settings)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def features(target, tokens, aux_layers):
    """The target's states at every position before the root."""
    states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    return torch.cat([states[aux_layer] for aux_layer in aux_layers], dim=-1)


def pad(states, rows):
    return torch.nn.functional.pad(states, (0, 0, 0, rows - states.shape[1]))


def widen(logits):
    if len(logits) == VOCAB:
        return logits
    return torch.full((VOCAB,), -torch.inf).index_copy(0, HOT, logits)


def reduce_vocabulary(model):
    if model.d2t is not None and len(model.d2t) < VOCAB:
        model.d2t.copy_(HOT - torch.arange(len(HOT)))


def standalone(folder, target, **settings):
    model = write_target(folder, seed=5, **POSITIONS | settings)
    return lambda tokens, path: model(torch.tensor([tokens + path])).logits[0, -1, :VOCAB]


def dflash_package(kind, folder, target, layers=2, run_block=BLOCK, nested=None, **settings):
    """Returns a model of the class `kind`, and its states [1, depths, hidden] after `tokens`."""
    from dflash.model import _draft_value, _raw_input_embeddings

    nested = {"mask_token_id": MASK} | ({"target_layer_ids": [4, 0]} if nested is None else nested)
    own = {"block_size": BLOCK, "num_target_layers": TARGET_LAYERS, "dflash_config": nested}
    model = randomize(kind(layer_config("qwen3", layers, **own | settings)), 1)
    model.save_pretrained(folder)

    def states(tokens):
        block = torch.tensor([[tokens[-1]] + [MASK] * (run_block - 1)])
        scale = _draft_value(model.config, "input_embedding_scale", 1.0)
        return model(
            position_ids=torch.arange(len(tokens) - 1 + run_block)[None],
            noise_embedding=_raw_input_embeddings(target, block, scale),
            target_hidden=features(target, tokens, [i + 1 for i in model.target_layer_ids]),
        )[:, 1:]

    return model, states


def dflash(folder, target, **settings):
    from dflash.model import DFlashDraftModel

    model, states = dflash_package(DFlashDraftModel, folder, target, **settings)
    return lambda tokens, path: model.compute_logits(states(tokens), target.lm_head)[0, len(path)]


def selected(model, state, logits, parent):
    """One depth's candidates after `parent`, and their log-probabilities.

    The dflash package's selector gives each its share of what the `logits` [V] gave them together.
    """
    _, candidates, shares = model.candidate_selector.select(
        state, logits[None, None], torch.tensor([parent]), temperature=1
    )
    candidates = candidates.flatten()
    return candidates, shares.flatten().log() + logits.log_softmax(0)[candidates].logsumexp(0)


def specforge_dspark(folder, target, nested=None, **settings):
    """Runs the training pass, whose labels say which row predicts which position."""
    from specforge.algorithms.common.dflash_family_model import OnlineDSparkModel
    from specforge.modeling.draft.dspark import DSparkDraftModel

    own = {"mask_token_id": MASK, "target_layer_ids": [1, 5], "markov_rank": 6}
    own |= {"enable_confidence_head": True} | (nested or {})
    settings |= {"block_size": BLOCK, "num_target_layers": TARGET_LAYERS, "dflash_config": own}
    model = randomize(DSparkDraftModel(layer_config("qwen3", 2, **settings)), 1)
    model.save_pretrained(folder)
    trainer = OnlineDSparkModel(
        model, target.lm_head, target.model.embed_tokens, MASK, BLOCK, "sdpa"
    )

    def logits(tokens, path):
        ids, seen = torch.tensor([tokens + path + [0] * BLOCK]), {}
        anchor = torch.tensor([[len(tokens) - 1]]), torch.tensor([[True]])
        trainer._sample_anchor_positions = lambda *_: anchor
        trainer._compute_dspark_loss = lambda **given: seen.update(given) or (0, {"accuracy": 0})
        trainer(ids, pad(features(target, tokens, [2, 6]), ids.shape[1]), torch.ones(ids.shape))
        states = seen["output_hidden"].view(1, 1, BLOCK, HIDDEN)
        rows = model.apply_logits_head(
            target.lm_head(states), prev_token_ids=seen["prev_token_ids"], hidden_states=states
        )
        return rows[seen["safe_label_indices"] == len(tokens) + len(path)][0]

    return logits


def _speculator(model_class, layer, **settings):
    from speculators import SpeculatorsConfig, VerifierConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    about = SpeculatorsConfig(
        algorithm="any",
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=[]),
    )
    layer._attn_implementation = "eager"
    settings = {"draft_vocab_size": len(HOT)} | settings
    config = model_class.config_class(
        transformer_layer_config=layer, speculators_config=about, **settings
    )
    model = randomize(model_class(config), 1)
    reduce_vocabulary(model)
    return model


def speculators_block(folder, target, kind, family="qwen3", layer=None, **settings):
    """Runs the training pass, whose loss mask says which row is the first to predict."""
    from speculators.models.dflash import core as dflash_core
    from speculators.models.dspark import core as dspark_core

    core, aux_layers = {"dflash": dflash_core, "dspark": dspark_core}[kind], [6, 1, 3]
    model = _speculator(
        core.DSparkDraftModel if kind == "dspark" else core.DFlashDraftModel,
        layer_config(family, 2, **layer or {}),
        block_size=BLOCK,
        mask_token_id=MASK,
        aux_hidden_state_layer_ids=aux_layers,
        **settings,
    )
    model.save_pretrained(folder)
    model.embed_tokens.weight.data = target.model.embed_tokens.weight
    if not model.use_draft_vocab:
        model.lm_head.weight.data = target.lm_head.weight

    def logits(tokens, path):
        ids = torch.tensor([tokens + path + [0] * BLOCK])
        states = pad(features(target, tokens, aux_layers), ids.shape[1])
        anchor = torch.tensor([len(tokens) - 1]), torch.tensor([True])
        with (
            patch.object(dflash_core, "select_anchors", return_value=anchor),
            patch.object(core, "compute_metrics", return_value=(0, {})) as loss,
        ):
            model(states, ids, torch.ones(ids.shape), states[..., :HIDDEN], ids * 0, max_anchors=1)
        rows, *_, trained, _ = loss.call_args.args
        return widen(rows[trained > 0][len(path)])

    return logits


def speculators_dflash2(folder, target, layer, **settings):
    """Returns `offers_after(tokens)(path)`: the candidates after a path, as `selected` does."""
    from speculators.models.dflash import core
    from speculators.models.dflash2 import DFlash2DraftModel

    aux_layers = [6, 1, 3]
    settings |= {"block_size": BLOCK, "mask_token_id": MASK, "draft_vocab_size": VOCAB}
    layer = layer_config("qwen3", 2, **layer)
    model = _speculator(DFlash2DraftModel, layer, aux_hidden_state_layer_ids=aux_layers, **settings)
    model.save_pretrained(folder)
    model.embed_tokens.weight.data = target.model.embed_tokens.weight
    model.lm_head.weight.data = target.lm_head.weight

    def offers_after(tokens):
        ids = torch.tensor([tokens + [0] * BLOCK])
        states = pad(features(target, tokens, aux_layers), ids.shape[1])
        anchor = torch.tensor([len(tokens) - 1]), torch.tensor([True])
        with patch.object(core, "select_anchors", return_value=anchor):
            hidden, logits, *_ = model._backbone_forward(
                states, ids, torch.ones(ids.shape), states[..., :HIDDEN], ids * 0, max_anchors=1
            )

        def offer(path):
            row = len(path) + (not model.config.sample_from_anchor)
            unary, selector = logits[0, row].log_softmax(0), model.candidate_selector
            best, candidates = unary.topk(selector.top_k)
            parent = torch.tensor([*tokens, *path][-1])
            scores = selector.score_candidates(unary, hidden[0, row], parent, candidates)
            return candidates, scores.log_softmax(0) + best.logsumexp(0)

        return offer

    return offers_after


def _unroll(step, first, tokens, path):
    """An EAGLE head's last state. Each token of the path is paired with the state before it."""
    ids = tokens[1:]
    state = step(first, ids)
    for token in path:
        first, ids = torch.cat([first, state], dim=1), [*ids, token]
        state = step(first, ids)
    return state[0, 0]


def eagle(folder, target, bias=True, layers=1, hot=False):
    """Saved as the authors publish it: pytorch_model.bin, under the name of a plain Llama."""
    from eagle.model.cnets import Model

    config = TINY_CONFIG | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    config |= {"num_hidden_layers": layers, "hidden_act": "silu", "rms_norm_eps": 1e-2}
    config |= {"pad_token_id": 0, "rope_scaling": None, "pretraining_tp": 1, "bias": bias}
    model = randomize(Model(SimpleNamespace(**config), bias=bias), 1)
    model.fc.weight.data /= 4  # With no norms, larger states would amplify rounding at each depth.
    model.embed_tokens.weight.data = target.model.embed_tokens.weight.data
    folder.mkdir()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 16}))

    def step(states, ids):
        return model(states, input_ids=torch.tensor([ids]))[:, -1:]

    def logits(tokens, path):
        state = _unroll(step, features(target, tokens, [-1]), tokens, path)
        return widen(target.lm_head(state)[HOT if hot else ...])

    return logits


def specforge_eagle3(
    folder, target, aux_layers=(2, 4, 5), own_embedding=False, fc=None, norm_output=None, **settings
):
    """An `fc` or a shared embedding is used, but left out of the checkpoint.

    SpecForge 0.2.0 misreads `norm_output`, so it is not told of it, and that norm is applied here.
    """
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    settings = {"draft_vocab_size": len(HOT), "max_position_embeddings": 64} | settings
    model = randomize(LlamaForCausalLMEagle3(layer_config("llama", 1, **settings)), 1)
    reduce_vocabulary(model)
    tensors = model.state_dict()
    if fc is not None:
        model.fc.weight.data = fc
        del tensors["fc.weight"]
    if not own_embedding:
        model.embed_tokens.weight.data = target.model.embed_tokens.weight.data
        del tensors["embed_tokens.weight"]
    model.save_pretrained(folder, state_dict=tensors)
    edit_config(folder, max_position_embeddings=16, norm_output=norm_output)

    def step(states, ids):
        embedded, positions = model.embed_input_ids(torch.tensor([ids])), torch.arange(len(ids))
        state = model.backbone(embedded, states, None, None, positions[None])[:, -1:]
        return model.norm(state) if norm_output else state

    def logits(tokens, path):
        first = model.project_hidden_states(features(target, tokens, aux_layers))
        state = _unroll(step, first, tokens, path)
        return widen(model.lm_head(state) if norm_output else model.compute_logits(state))

    return logits


def speculators_eagle3(folder, target, family="llama", layers=1, **settings):
    """Runs the training pass, whose step d is depth d + 1."""
    from speculators.models.eagle3 import Eagle3DraftModel

    model = _speculator(Eagle3DraftModel, layer_config(family, layers), **settings)
    model.save_pretrained(folder)
    aux_layers, steps = settings.get("eagle_aux_hidden_state_layer_ids", (2, 4, 5)), []
    model.lm_head.register_forward_hook(lambda *call: steps.append(call[-1]))

    def logits(tokens, path):
        ids = torch.tensor([tokens[1:] + path])
        states = pad(features(target, tokens, aux_layers), ids.shape[1])
        model(states, ids, ids * 0, ttt_steps=len(path) + 1)
        return widen(steps[-1][0, len(tokens) - 2])

    return logits
