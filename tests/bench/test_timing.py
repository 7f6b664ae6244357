import asyncio

from longstride.bench.timing import run_users


def test_requests_run_at_the_given_concurrency_and_return_in_order():
    active, concurrencies = set(), []

    async def send(prompt, options):
        active.add(prompt)
        concurrencies.append(len(active))
        await asyncio.sleep(0)
        active.remove(prompt)
        return prompt

    assert asyncio.run(run_users(send, list("abcdefg"), {}, 3)) == list("abcdefg")
    assert max(concurrencies) == 3
