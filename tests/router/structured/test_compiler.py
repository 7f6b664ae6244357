"""The grammar compiler's process, queues and cache."""

import asyncio
import subprocess
import sys
import threading

import psutil
import pytest

from longstride.router.structured.compiler import Compiler
from longstride.router.structured.spec import TOO_COMPLEX, Grammar, ReplySpec


def regex(text):
    return ReplySpec("regex", text)


def compile_all(compiler, *specs):
    async def together():
        return await asyncio.gather(*map(compiler.compile, specs))

    return asyncio.run(together())


@pytest.fixture
def compiler():
    compiler = Compiler(cache_bytes=20_000)
    yield compiler
    process, connection = compiler._process
    connection.close()
    assert process.wait(30) == 0


def test_grammars_share_one_interpreter_and_a_bounded_cache(compiler, monkeypatch):
    asked, ask = [], compiler._compile_in_fork
    monkeypatch.setattr(
        compiler,
        "_compile_in_fork",
        lambda *args: asked.append(args[0].output_source) or ask(*args),
    )
    assert len(set(compile_all(compiler, *[regex("a")] * 8))) == 1
    process = compiler._process
    for text in ["b", "a", "c" * 9000, "d" * 9000, "a"]:
        assert isinstance(compile_all(compiler, regex(text))[0], Grammar)
    assert [text[0] for text in asked] == list("abcda")
    assert compiler._process is process


def test_slow_grammars_hold_up_no_small_one_and_end_with_their_callers(compiler):
    async def scenario():
        slow = [asyncio.create_task(compiler.compile(regex(f"{c}?" * 30_000))) for c in "ab"]
        assert isinstance(await compiler.compile(regex("a")), Grammar)
        while compiler._slow_queue.threads._work_queue.qsize() < 2:
            await asyncio.sleep(0.01)
        slow[1].cancel()
        await asyncio.wait(slow[1:])
        assert not slow[0].done()
        release.set()
        assert (await slow[0]).problem == TOO_COMPLEX

    release, asked, ask = threading.Event(), [], compiler._compile_in_fork
    compiler._compile_in_fork = lambda spec, seconds: (
        asked.append((spec.output_source[0], seconds)) or ask(spec, seconds)
    )
    for _ in range(2):  # As if two slow grammars ran for ever.
        compiler._slow_queue.threads.submit(release.wait, 60)
    asyncio.run(scenario())
    assert [text for text, seconds in asked if seconds == compiler._slow_queue.cpu_seconds] == ["a"]


def test_a_stack_overflow_ends_only_its_own_fork(compiler, capfd):
    chain = "start: a0\n" + "".join(f'a{i}: a{i + 1} "x"\n' for i in range(3500)) + 'a3500: "x"'
    assert compile_all(compiler, ReplySpec("grammar", chain))[0].problem == TOO_COMPLEX
    assert compiler._process[0].poll() is None
    assert capfd.readouterr().err == ""


def test_a_dead_process_is_replaced(compiler):
    compiler.start()
    process, connection = compiler._process
    process.kill()
    process.wait()
    assert isinstance(compile_all(compiler, regex("a"))[0], Grammar)
    connection.close()


def test_the_process_ends_with_a_router_that_is_killed():
    program = "from longstride.router.structured.compiler import Compiler\n"
    program += "compiler = Compiler(); compiler.start(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as router:
        router.stdout.readline()
        assert len(psutil.Process(router.pid).children()) == 1
        router.kill()
        assert router.communicate(timeout=60)[0] == b""  # The compiler holds this pipe too.


def test_the_process_has_the_formats_and_no_heavy_library():
    program = "import sys, longstride.router.structured.compiler_process; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "longstride.router.formats.hermes" in modules
    assert not modules & {"grpc", "google.protobuf", "jinja2", "torch", "transformers"}
