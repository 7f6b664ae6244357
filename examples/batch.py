"""Sample two answers to each prompt, and print JSON lines: python examples/batch.py [HOST:PORT]"""

import json
import sys

import longstride

questions = [f"What is the capital of {country}?" for country in ("France", "Italy", "Japan")]
prompts = [[{"role": "user", "content": question}] for question in questions]
seeds = [{"seed": 2 * i} for i in range(len(prompts))]  # Choice c uses its prompt's seed + c.

with longstride.Client(*sys.argv[1:]) as client:
    results = client.generate_batch(prompts, per_prompt=seeds, n=2, max_tokens=8, logprobs=0)

for result in results:
    if result.error:
        print(result.error, file=sys.stderr)
    else:
        print(json.dumps(result.to_dict()))
