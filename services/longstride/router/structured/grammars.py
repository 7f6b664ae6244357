"""Decides what a request's grammar must hold its reply to, and has that grammar compiled."""

from longstride.router.errors import invalid
from longstride.router.limits import MAX_GRAMMAR_CHARS, MAX_SCHEMA_CHARS
from longstride.router.structured.compiler import Compiler
from longstride.router.structured.spec import (
    CallsSpec,
    GrammarError,
    ReasoningSpec,
    ReplySpec,
    ToolSpec,
)
from longstride.router.text.chat import END_THINK, THINK, Reply, Thinking, ToolFormat
from longstride.router.text.vocabulary import Vocabulary
from longstride.v1.inference_pb2 import GenerateRequest, Tool

_COMPILER = Compiler()


def start_compiler() -> None:
    """Spares the first grammar the wait for a new process."""
    _COMPILER.start()


def output_format(request: GenerateRequest) -> str | None:
    """The name of the field that restricts the text, if one does."""
    name = request.WhichOneof("format")
    return None if name == "json_object" and not request.json_object else name


def restricts_calls(request: GenerateRequest) -> bool:
    if not request.tools or request.tool_choice == "none":
        return False
    return _must_call(request) or _one_call(request) or any(tool.strict for tool in request.tools)


async def build_grammar(
    request: GenerateRequest, reply: Reply, vocabulary: Vocabulary, scope: bytes
) -> tuple[str, int | None]:
    """A grammar that is known to compile, and the token after which it applies, if any."""
    _check_size(request, reply)
    if request.min_tokens:
        raise invalid("min_tokens", "cannot be used with a grammar, which may have to end sooner")
    text_format = None if _must_call(request) else output_format(request)
    reasoning = ReasoningSpec(THINK, END_THINK, begun=reply.thinking is Thinking.BEGUN)
    spec = ReplySpec(
        text_format=text_format,
        text="" if text_format in (None, "json_object") else getattr(request, text_format or ""),
        calls=_calls(request, reply.tool_format) if reply.tool_format else None,
        reasoning=None if reply.thinking is Thinking.NEVER else reasoning,
        added_ids=vocabulary.added_ids,
        scope=scope,
    )
    result = await _COMPILER.compile(spec)
    if isinstance(result, GrammarError):
        field = result.field or text_format or "tools"
        raise invalid(field, f"{result.verdict}: {result.problem}", reason=result.verdict)
    return result.text, result.start_token


def _calls(request: GenerateRequest, form: ToolFormat) -> CallsSpec:
    return CallsSpec(
        tools=tuple(
            _tool(tool) for tool in request.tools if request.required_tool in ("", tool.name)
        ),
        opener=form.opener,
        closer=form.closer,
        arguments_key=form.arguments_key,
        required=_must_call(request),
        parallel=not _one_call(request),
    )


def _tool(tool: Tool) -> ToolSpec:
    """A tool without parameters takes no arguments."""
    schema = '{"properties": {}}' if tool.parameters in ("", "{}") else tool.parameters
    return ToolSpec(tool.name, schema, tool.strict)


def _must_call(request: GenerateRequest) -> bool:
    return request.tool_choice == "required" or bool(request.required_tool)


def _one_call(request: GenerateRequest) -> bool:
    serial = request.HasField("parallel_tool_calls") and not request.parallel_tool_calls
    return serial or bool(request.required_tool)


def _check_size(request: GenerateRequest, reply: Reply) -> None:
    sizes = {name: len(getattr(request, name)) for name in ("json_schema", "regex", "grammar")}
    sizes["tools"] = sum(len(tool.parameters) for tool in request.tools if reply.tool_format)
    for name, size in sizes.items():
        most = MAX_GRAMMAR_CHARS if name in ("regex", "grammar") else MAX_SCHEMA_CHARS
        if size > most:
            raise invalid(name, f"may have at most {most} characters, not {size}")
