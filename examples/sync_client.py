"""Stream an answer over gRPC: python examples/sync_client.py [HOST:PORT]"""

import sys

import longstride

messages = [{"role": "user", "content": "What is the capital of France?"}]

with longstride.Client(*sys.argv[1:]) as client:
    for chunk in client.stream(messages, temperature=0, max_tokens=8):
        print(chunk.text, end="", flush=True)
        if chunk.usage:
            print(f"\n{chunk.usage.completion_tokens} tokens")
