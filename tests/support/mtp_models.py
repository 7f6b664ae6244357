"""The MTP head in plain torch, as SGLang's and vLLM's source define it, and a way to train one.

transformers drops `mtp.*`, so it runs only the target here.
"""

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support.fp8_models import BLOCK
from tests.support.hybrid_models import write_hybrid
from tests.support.tiny_models import VOCAB, write_tokenizer


def head_tensors(folder):
    """The checkpoint's `mtp.*` tensors as it names them, with FP8 blocks multiplied out."""
    stored, tensors = load_file(folder / "model.safetensors"), {}
    for key, tensor in stored.items():
        if key.startswith("mtp.") and not key.endswith("_scale_inv"):
            tensors[key] = tensor.float()
            if (scales := stored.get(f"{key}_scale_inv")) is not None:
                each = torch.kron(scales, torch.ones(BLOCK))
                tensors[key] *= each[: tensor.shape[0], : tensor.shape[1]]
    return tensors


def replace_head(folder, tensors):
    file = folder / "model.safetensors"
    kept = {key: each for key, each in load_file(file).items() if not key.startswith("mtp.")}
    save_file(kept | {key: each.detach().clone() for key, each in tensors.items()}, file)


class ReferenceHead:
    def __init__(self, target, tensors):
        self.target, self.config, self.tensors = target, target.config, tensors

    def logits(self, tokens, path):
        """For the token after `path`, which are draft tokens that follow the root `tokens[-1]`."""
        hidden = self.target.model(torch.tensor([tokens[:-1]])).last_hidden_state
        following = tokens[1:]
        states = self.run(torch.tensor([following]), hidden)
        for token in path:
            following, hidden = [*following, token], torch.cat([hidden, states[:, -1:]], 1)
            states = self.run(torch.tensor([following]), hidden)
        return self.target.lm_head(states[0, -1])

    def run(self, following, hidden):
        """`following` [B, T] holds the token after each of the `hidden` [B, T, hidden] states."""
        embedded = self.norm("pre_fc_norm_embedding", self.target.model.embed_tokens(following))
        x = self.linear("fc", torch.cat([embedded, self.norm("pre_fc_norm_hidden", hidden)], -1))
        x = x + self.attend(self.norm("layers.0.input_layernorm", x))
        x = x + self.feed_forward(self.norm("layers.0.post_attention_layernorm", x))
        return self.norm("norm", x)

    def linear(self, name, x):
        return x @ self.tensors[f"mtp.{name}.weight"].T

    def norm(self, name, x):
        scale = (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).rsqrt()
        return x * scale * (1 + self.tensors[f"mtp.{name}.weight"])

    def attend(self, x):
        at, size = "layers.0.self_attn", self.config.head_dim
        q, gate = self.linear(f"{at}.q_proj", x).unflatten(-1, (-1, 2, size)).unbind(-2)
        k, v = (self.linear(f"{at}.{p}_proj", x).unflatten(-1, (-1, size)) for p in "kv")
        q, k = self.rotate(self.norm(f"{at}.q_norm", q)), self.rotate(self.norm(f"{at}.k_norm", k))
        by_head = (each.transpose(1, 2) for each in (q, k, v))
        mixed = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        return self.linear(f"{at}.o_proj", (mixed.transpose(1, 2) * gate.sigmoid()).flatten(2))

    def rotate(self, x):
        """Row i of `x` [B, T, heads, size] is at position i: that of the state, not the token."""
        rope = self.config.rope_parameters
        half = int(x.shape[-1] * rope["partial_rotary_factor"]) // 2
        speeds = rope["rope_theta"] ** (-torch.arange(half) / half)
        angles = torch.arange(x.shape[1])[:, None, None] * speeds
        a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

    def feed_forward(self, x):
        at = "layers.0.mlp"
        if f"mtp.{at}.gate.weight" not in self.tensors:
            return self.swiglu(at, x)
        probabilities = self.linear(f"{at}.gate", x).softmax(-1)
        weights, chosen = probabilities.topk(self.config.num_experts_per_tok)
        weights = torch.zeros_like(probabilities).scatter(-1, chosen, F.normalize(weights, 1, -1))
        out = self.linear(f"{at}.shared_expert_gate", x).sigmoid()
        out = out * self.swiglu(f"{at}.shared_expert", x)
        for expert, weight in enumerate(weights.split(1, -1)):
            out = out + weight * self.swiglu(f"{at}.experts.{expert}", x)
        return out

    def swiglu(self, at, x):
        gate, up = (self.linear(f"{at}.{part}_proj", x) for part in ("gate", "up"))
        return self.linear(f"{at}.down_proj", F.silu(gate) * up)


def write_learnable_hybrid(folder, family="qwen3_5", **settings):
    """The next token follows mostly from the last one, since no head could learn a random model."""
    model = write_hybrid(folder, family, **settings)
    stored = load_file(folder / "model.safetensors")
    for key, tensor in [*stored.items(), *model.state_dict().items()]:
        if any(part in key for part in ("o_proj", "out_proj", "down_proj")):
            tensor *= 0.01
        elif key == "lm_head.weight":  # Few tokens, and no early end.
            tensor *= 2
            tensor[:40] = tensor[60:] = 0
    save_file(stored, folder / "model.safetensors")
    write_tokenizer(folder)
    return model


def train_head(folder, target, steps=120):
    """Distil the folder's head from the target on random text, at the first two depths."""
    tokens = torch.randint(2, VOCAB, (64, 24), generator=torch.Generator().manual_seed(0))
    hidden = target.model(tokens).last_hidden_state
    labels = target.lm_head(hidden).softmax(-1)
    tensors = {key: each.requires_grad_() for key, each in head_tensors(folder).items()}
    head, optimizer = ReferenceHead(target, tensors), torch.optim.Adam(tensors.values(), 0.02)
    for step in range(steps):
        rows, loss = slice(step % 4, None, 4), 0
        states = hidden[rows]
        for depth in 1, 2:
            states = head.run(tokens[rows, depth:], states[:, :-1])
            loss += F.cross_entropy(target.lm_head(states).mT, labels[rows, depth:].mT)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    replace_head(folder, tensors)
