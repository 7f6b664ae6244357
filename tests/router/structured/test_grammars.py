"""The grammar of a whole reply, callers' own grammars, and the process that compiles them."""

import asyncio
import json
import subprocess
import sys
import threading

import psutil
import pytest

from longstride.router.errors import ApiError
from longstride.router.structured.compiler import Compiler
from longstride.router.structured.spec import TOO_COMPLEX, Grammar, ReplySpec
from longstride.router.text.chat import LLAMA, Thinking
from tests.router.structured.grammar_probe import MARKERS, Probe, call, record, tokenizers, tool

SPAN = record({"end": {"type": "integer"}, "start": {"type": "integer"}})
GOOD, BAD, EXTRA = call({"end": 1}), call({"end": "1"}), call({"step": 2, "end": 1})
either_markers = pytest.mark.parametrize("markers", [MARKERS, ()], ids=["tokens", "text"])


def test_only_strict_and_forced_calls_are_held_to_the_listed_properties():
    Probe(tools=[tool(SPAN)], parallel_tool_calls=False).check([GOOD, EXTRA], [BAD])
    Probe(tools=[tool(SPAN)], tool_choice="required").check([GOOD], [BAD, EXTRA])
    Probe(tools=[tool(SPAN, strict=True)]).check([GOOD], [BAD, EXTRA])
    listed_apart = SPAN | {"allOf": [record({"step": {}})]}
    Probe(tools=[tool(listed_apart, strict=True)]).check([EXTRA], [call({"other": 1})])


def test_a_strict_tool_does_not_bind_the_others():
    probe = Probe(tools=[tool(SPAN), tool(SPAN, strict=True, name="g")])
    probe.check([GOOD, BAD, EXTRA], [call({"end": "1"}, "g")])


@either_markers
def test_text_may_surround_calls(markers):
    allowed = [f"First:\n{GOOD}\nThen:\n{GOOD}\nDone.", f"{GOOD}\n\n{GOOD}"]
    Probe(tools=[tool(SPAN, strict=True)], markers=markers).check(allowed, [f"{GOOD}\nThen {BAD}"])


@either_markers
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("thinking", [Thinking.BEGUN, Thinking.MAYBE])
def test_a_call_inside_reasoning_is_kept_and_checked(markers, choice, thinking):
    opening = "<think>" if thinking is Thinking.MAYBE and markers else ""
    tools = [tool(SPAN, strict=True)]
    probe = Probe(tools=tools, tool_choice=choice, thinking=thinking, markers=markers)
    if thinking is Thinking.MAYBE and not markers:  # Such a model is not let into a think block.
        return probe.check([GOOD], [BAD])
    allowed = [
        f"Hm.\n{GOOD}",
        f"Hm.\n{GOOD}\n</think>\n\n{GOOD}",
        f"<think>Hm.</think>\n\n{GOOD}",
        f"I use <tool_call> tags.\n</think>\n\n{GOOD}",
    ]
    probe.check(allowed, [f"Hm.\n{BAD}", f"Hm.</think>{BAD}"], lambda text: opening + text)


def test_llama_may_answer_in_json_beside_its_tools():
    tools = [tool(SPAN, strict=True)]
    good, bad = (f'{{"name":"f", "parameters": {{"end": {end}}}}}' for end in ("1", "[]"))
    allowed = [good, f"{good}; {good}", '{"answer": 4}', '{"name": "Ada"}']
    Probe(LLAMA, tools=tools).check([*allowed, "Hello"], [bad])
    Probe(LLAMA, tools=tools, json_object=True).check(allowed, ["Hello"])


@pytest.mark.parametrize(
    ("grammar", "allowed", "refused"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "asks"], ["cat"]),
        ('root ::= "<" .+', ["<a\nb"], ["<"]),
        ('root ::= "(" root ")" | "x"', ["((x))"], ["(x"]),
        ('start: a\na: "x" a? // a\n  | [a] "y" -> a\nunused: "x" unused', ["xxy"], ["z"]),
        ('start: "%json " %json {"const": 9007199254740993}', ["%json 9007199254740993"], []),
        ('start: "a" <think> "<b>" /<c>/', ["a<think><b><c>"], ["a<b><c>"]),
    ],
    ids=range(6),
)
def test_a_callers_grammar_keeps_its_meaning(grammar, allowed, refused):
    Probe(grammar=grammar).check(allowed, refused)


@pytest.mark.parametrize("token", ["<think>", "<\uff5cUser\uff5c>"])
def test_a_constant_may_spell_an_added_token(token):
    probe = Probe(json_schema=json.dumps({"const": token}), markers=(token,))
    _, guidance = tokenizers((token,))
    written = []
    while not probe.matcher.is_stopped():
        written.append(probe.matcher.compute_logit_bias().rindex(200))
        probe.matcher.consume_token(written[-1])
    assert json.loads(guidance.decode_str(written)) == token


@pytest.mark.parametrize(
    ("fields", "opening", "forced"),
    [
        ({"grammar": '%llguidance {"no_forcing": false}\nstart: /[xy]/ /a{99}/'}, "y", False),
        ({"regex": "[xy](a{400}){400}"}, "y", False),
        ({"json_schema": '{"pattern": "^[xy]a{160000}$"}'}, '"y', False),
        ({"regex": "[xy]a{99}"}, "y", True),
    ],
    ids=range(4),
)
def test_text_that_may_be_endless_is_not_read_ahead(fields, opening, forced):
    """Having read to the end of the only possible text, llguidance allows just one token."""
    probe = Probe(**fields)
    assert probe.matcher.consume_tokens(probe.backend.encode(opening).ids)
    assert (probe.matcher.compute_logit_bias().count(200) == 1) == forced


def test_an_ambiguous_regex_runs_to_its_end():
    Probe(regex=r"(\w+ ?){1,300}").check(["internationalization of the words " * 20], ["a  b"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"grammar": 'root ::= "a" root'}, "its first rule can never end"),
        ({"grammar": 'root ::= "x" | loop\nloop ::= ([ab] loop)+'}, "the rule loop can never end"),
        ({"grammar": 'start: "x" a\na: b "y"\n | a\nb: a{1,2}'}, "can never end"),
        ({"regex": r"[^\s\S]"}, "no text can match it"),
        ({"regex": r"a\b"}, "word boundaries are not supported"),
        ({"regex": "(a{1000}){1000}{1000}"}, TOO_COMPLEX),
        ({"grammar": 'start: %json {"const": 9007199254740993, "x-guidance": {}}'}, "0993 would"),
        ({"grammar": 'start: "a" <|nope|>'}, r"the model has no token <\|nope\|>$"),
        ({"grammar": 'start: /a+/ "a"'}, TOO_COMPLEX),
    ],
    ids=range(9),
)
def test_dead_ends_are_refused_in_plain_words(fields, message):
    with pytest.raises(ApiError, match=message) as caught:
        Probe(**fields)
    assert (caught.value.http_status, caught.value.param) == (400, *fields)
    assert "verbose" not in str(caught.value)


def regex(text):
    return ReplySpec("regex", text, None, None, {})


def compile_all(compiler, *specs):
    async def together():
        return await asyncio.gather(*map(compiler.compile, specs))

    return asyncio.run(together())


@pytest.fixture
def compiler():
    compiler = Compiler(cache_bytes=20_000)
    yield compiler
    helper, connection = compiler._helper
    connection.close()
    assert helper.wait(30) == 0


def test_grammars_share_one_interpreter_and_a_bounded_cache(compiler, monkeypatch):
    asked, ask = [], compiler._ask
    monkeypatch.setattr(compiler, "_ask", lambda *args: asked.append(args[0].text) or ask(*args))
    assert len(set(compile_all(compiler, *[regex("a")] * 8))) == 1
    helper = compiler._helper
    for text in ["b", "a", "c" * 9000, "d" * 9000, "a"]:
        assert isinstance(compile_all(compiler, regex(text))[0], Grammar)
    assert [text[0] for text in asked] == list("abcda")
    assert compiler._helper is helper


def test_slow_grammars_hold_up_no_small_one_and_end_with_their_callers(compiler):
    async def scenario():
        slow = [asyncio.create_task(compiler.compile(regex(f"{c}?" * 30_000))) for c in "ab"]
        assert isinstance(await compiler.compile(regex("a")), Grammar)
        while compiler._slow.threads._work_queue.qsize() < 2:
            await asyncio.sleep(0.01)
        slow[1].cancel()
        await asyncio.wait(slow[1:])
        assert not slow[0].done()
        thaw.set()
        assert (await slow[0]).problem == TOO_COMPLEX

    thaw, asked, ask = threading.Event(), [], compiler._ask
    compiler._ask = lambda spec, seconds: (
        asked.append((spec.text[0], seconds)) or ask(spec, seconds)
    )
    for _ in range(2):  # As if two slow grammars ran for ever.
        compiler._slow.threads.submit(thaw.wait, 60)
    asyncio.run(scenario())
    assert [text for text, seconds in asked if seconds == compiler._slow.cpu_seconds] == ["a"]


def test_a_stack_overflow_ends_only_its_own_fork(compiler, capfd):
    chain = "start: a0\n" + "".join(f'a{i}: a{i + 1} "x"\n' for i in range(3500)) + 'a3500: "x"'
    assert (
        compile_all(compiler, ReplySpec("grammar", chain, None, None, {}))[0].problem == TOO_COMPLEX
    )
    assert compiler._helper[0].poll() is None
    assert capfd.readouterr().err == ""


def test_a_lost_helper_is_replaced(compiler):
    compiler.start()
    helper, connection = compiler._helper
    helper.kill()
    helper.wait()
    assert isinstance(compile_all(compiler, regex("a"))[0], Grammar)
    connection.close()


def test_the_helper_ends_with_a_router_that_is_killed():
    program = "from longstride.router.structured.compiler import Compiler\n"
    program += "compiler = Compiler(); compiler.start(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as router:
        router.stdout.readline()
        assert len(psutil.Process(router.pid).children()) == 1
        router.kill()
        assert router.communicate(timeout=60)[0] == b""  # The helper holds this pipe while it runs.
