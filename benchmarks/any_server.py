"""One user's decoding speed on chat and code edits, against any OpenAI-compatible server.

python benchmarks/any_server.py http://127.0.0.1:8000/v1
"""

import colorsys
import heapq
import inspect
import sys
import time

from openai import OpenAI

MAX_TOKENS = 128
CHAT = [
    "Why do leaves change colour in autumn?",
    "Suggest a weekend plan for a family visiting Lisbon.",
    "Write a short email that politely declines a meeting.",
]
EDITS = [
    (colorsys.rgb_to_hsv, "Rename `maxc` to `largest`"),
    (heapq._siftdown, "Rename `newitem` to `item`"),
    (colorsys._v, "Rename `hue` to `angle`"),
]
PROMPTS = {
    "chat": CHAT,
    "code edit": [
        f"```python\n{inspect.getsource(function)}```\n{change}. Reply with the whole function."
        for function, change in EDITS
    ],
}


def decode(client, model, prompt):
    """The tokens after the first, and the seconds from the first to the last."""
    arrivals = []
    for chunk in client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": prompt}], max_tokens=MAX_TOKENS,
        temperature=0, stream=True, stream_options={"include_usage": True},
    ):  # fmt: skip
        if chunk.choices and chunk.choices[0].delta.content:
            arrivals.append(time.perf_counter())
    return chunk.usage.completion_tokens - 1, arrivals[-1] - arrivals[0]


def main():
    client = OpenAI(base_url=sys.argv[1], api_key="none")
    model = client.models.list().data[0].id
    decode(client, model, "Say hello.")
    for kind, prompts in PROMPTS.items():
        runs = [decode(client, model, prompt) for prompt in prompts]
        speeds = "".join(f"{tokens / seconds:7.1f}" for tokens, seconds in runs)
        print(f"{kind:10}{speeds} tokens/s")


if __name__ == "__main__":
    main()
