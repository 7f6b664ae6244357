"""Ask several questions at once: python examples/async_client.py [HOST:PORT]"""

import asyncio
import sys

import longstride


async def main() -> None:
    questions = [f"What is the capital of {country}?" for country in ("France", "Italy", "Japan")]
    async with longstride.AsyncClient(*sys.argv[1:]) as client:
        calls = [
            client.generate([{"role": "user", "content": question}], temperature=0, max_tokens=8)
            for question in questions
        ]
        for result in await asyncio.gather(*calls):
            print(result.text)


asyncio.run(main())
