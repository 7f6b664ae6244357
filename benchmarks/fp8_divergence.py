"""How far `--quantization fp8` moves a model's next-token distribution from bfloat16's.

    python benchmarks/fp8_divergence.py HuggingFaceTB/SmolLM2-135M-Instruct

Runs on a CPU. The text is the model's own greedy answers to the built-in prompts. A GPU's
arithmetic is that of the kernels' references: FP8 weights and activations, summed in float32.
"""

import argparse
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from longstride.config import Config
from longstride.drafters.registry import target_config
from longstride.layers.forward_batch import DenseBatch
from longstride.layers.rotary import RopeTables
from longstride.models.loader import load_weights
from longstride.models.registry import build_model
from longstride.prompts.reading import read_prompts
from longstride.weights.files import open_tensors
from longstride_kernels.gemm.fp8 import quantize

CPU = torch.device("cpu")


def own_answers(name, count, length):
    """(prompt and answer, where the answer starts) for prompts spread over the categories."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = read_prompts(None)
    chats = [prompt.messages for prompt in prompts[:: max(len(prompts) // count, 1)][:count]]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    written = model.generate(**batch, max_new_tokens=length, do_sample=False)
    for row, mask in zip(written, batch["attention_mask"], strict=True):
        prompt, answer = row[: len(mask)][mask.bool()], row[len(mask) :]
        yield (
            torch.cat([prompt, answer[(answer == tokenizer.eos_token_id).cumsum(0) == 0]]),
            len(prompt),
        )


def logprobs(name, texts, dtype, quantization="auto", as_gpu=False):
    model = build_model(target_config(Config(name, quantization=quantization)))
    load_weights(model, open_tensors(name, None), name, CPU, dtype)
    states = []
    with patch(
        "longstride.weights.quantization.fp8.quantize_activations",
        quantize if as_gpu else lambda x: x,
    ):
        for tokens, start in texts:
            batch = DenseBatch(RopeTables(len(tokens), CPU), torch.arange(len(tokens)))
            states.append(model(tokens[None], batch)[0][0, start - 1 :])
    return (torch.cat(states).float() @ model.head.float().T).log_softmax(1)


def report(label, reference, other):
    divergence = (reference.exp() * (reference - other)).sum(1)
    gaps = reference.amax(1) - reference.gather(1, other.argmax(1, keepdim=True))[:, 0]
    same = (gaps == 0).float().mean()
    figures = f"mean KL {divergence.mean():.4f}, same top {same:.1%}, largest gap {gaps.max():.2f}"
    print(f"{label:<46} {figures}", flush=True)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    name, texts = args.model, list(own_answers(args.model, args.prompts, args.max_tokens))
    reference = logprobs(name, texts, torch.bfloat16)
    print(f"{name}: {len(reference)} positions in {len(texts)} answers")
    report("float32", reference, logprobs(name, texts, torch.float32))
    report("FP8 weights, as on a CPU", reference, logprobs(name, texts, torch.float32, "fp8"))
    gpu = logprobs(name, texts, torch.bfloat16, "fp8", as_gpu=True)
    report("FP8 weights and activations, as on a GPU", reference, gpu)
    # Another batch rounds the rest differently, and FP8's steps amplify that.
    again = logprobs(name, texts, torch.float32, "fp8", as_gpu=True)
    report("that, against itself with the rest in float32", gpu, again)


if __name__ == "__main__":
    main()
