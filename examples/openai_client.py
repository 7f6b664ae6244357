"""Streaming and structured output with `openai`: python examples/openai_client.py [HOST:PORT]"""

import sys

from openai import OpenAI
from pydantic import BaseModel, Field


class Capital(BaseModel):
    country: str = Field(max_length=20)
    capital: str = Field(max_length=20)


address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:8000"
client = OpenAI(base_url=f"http://{address}/v1", api_key="unused")
request = {
    "model": client.models.list().data[0].id,
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
}

for chunk in client.chat.completions.create(**request, max_tokens=8, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()

reply = client.chat.completions.parse(**request, response_format=Capital)
print(repr(reply.choices[0].message.parsed))
