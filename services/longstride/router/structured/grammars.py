"""Decides what a request's grammar must enforce, and has that grammar compiled."""

from longstride.router.errors import invalid
from longstride.router.formats.base import ReplyFormat, ReplyLayout
from longstride.router.limits import MAX_GRAMMAR_CHARS, MAX_SCHEMA_CHARS
from longstride.router.structured.compiler import Compiler
from longstride.router.structured.spec import CallsSpec, Grammar, GrammarError, ReplySpec, ToolSpec
from longstride.v1.inference_pb2 import GenerateRequest, Tool

_COMPILER = Compiler()


def start_compiler() -> None:
    """Start the compiler's process now, so that the first grammar need not wait for it."""
    _COMPILER.start()


def output_format(request: GenerateRequest) -> str | None:
    """Return the name of the request's field that restricts the answer's text, if one does."""
    name = request.WhichOneof("format")
    return None if name == "json_object" and not request.json_object else name


def callable_tools(request: GenerateRequest) -> list[Tool]:
    """Return the tools that the model may call. The prompt may list more."""
    if request.tool_choice == "none":
        return []
    names = {request.required_tool} if request.required_tool else set(request.allowed_tools)
    return [tool for tool in request.tools if not names or tool.name in names]


def restricts_calls(request: GenerateRequest) -> bool:
    """Return whether the request limits its tool calls in a way that needs a grammar."""
    if not (tools := callable_tools(request)):
        return False
    if len(tools) < len(request.tools) or any(tool.strict for tool in tools):
        return True
    return _requires_call(request) or not _allows_parallel_calls(request)


async def build_grammar(
    request: GenerateRequest, layout: ReplyLayout, added_ids: dict[str, int], cache_scope: bytes
) -> Grammar:
    """Return a grammar that is known to compile, or raise ApiError for the field at fault."""
    _check_sizes(request, layout)
    if request.min_tokens:
        raise invalid("min_tokens", "cannot be used with a grammar, which may have to end sooner")
    kind = None if _requires_call(request) else output_format(request)
    spec = ReplySpec(
        output_format=kind,
        output_source=getattr(request, kind) if kind and kind != "json_object" else "",
        calls=_calls_spec(request, layout.tool_format) if layout.tool_format else None,
        reasoning=layout.reasoning,
        starts_in_reasoning=layout.starts_in_reasoning,
        added_ids=added_ids,
        scope=cache_scope,
    )
    result = await _COMPILER.compile(spec)
    if isinstance(result, GrammarError):
        field = result.field or kind or "tools"
        raise invalid(field, f"{result.summary}: {result.problem}", reason=result.summary)
    return result


def _calls_spec(request: GenerateRequest, tool_format: ReplyFormat) -> CallsSpec:
    return CallsSpec(
        tool_format,
        tuple(map(_tool_spec, callable_tools(request))),
        required=_requires_call(request),
        parallel=_allows_parallel_calls(request),
    )


def _tool_spec(tool: Tool) -> ToolSpec:
    # A tool without parameters takes no arguments.
    schema = '{"properties": {}}' if tool.parameters in ("", "{}") else tool.parameters
    return ToolSpec(tool.name, schema, tool.strict)


def _requires_call(request: GenerateRequest) -> bool:
    return request.tool_choice == "required" or bool(request.required_tool)


def _allows_parallel_calls(request: GenerateRequest) -> bool:
    allowed = request.parallel_tool_calls or not request.HasField("parallel_tool_calls")
    return allowed and not request.required_tool


def _check_sizes(request: GenerateRequest, layout: ReplyLayout) -> None:
    sizes = {name: len(getattr(request, name)) for name in ("json_schema", "regex", "grammar")}
    sizes["tools"] = sum(len(tool.parameters) for tool in request.tools if layout.tool_format)
    for name, size in sizes.items():
        limit = MAX_GRAMMAR_CHARS if name in ("regex", "grammar") else MAX_SCHEMA_CHARS
        if size > limit:
            raise invalid(name, f"may have at most {limit} characters, not {size}")
