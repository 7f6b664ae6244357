"""Writes calls in Qwen's XML format, and parses replies as the router does."""

import json

from longstride.router.formats.base import ReplyLayout
from longstride.router.formats.qwen_xml import QwenXml
from longstride.v1.inference_pb2 import Tool
from tests.router.formats.test_parser import parse

QWEN_XML = QwenXml()


def parameter(key, text):
    return f"<parameter={key}>\n{text}\n</parameter>\n"


def xml_call(texts, name="f"):
    """Write a call, given each argument's text in a dict or a list of pairs."""
    pairs = texts.items() if isinstance(texts, dict) else texts
    body = "".join(parameter(*pair) for pair in pairs)
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def layout(schema, **fields):
    """Return the layout of a reply that may call `f`, whose schema is given."""
    types = {"f": QWEN_XML.argument_types(schema, lambda: None)}
    tools = {"f": Tool(name="f")}
    return ReplyLayout(QWEN_XML.reasoning, False, QWEN_XML, tools, types, **fields)


def parsed_arguments(schema, text, **fields):
    """Return the arguments of a reply that is one call and nothing else."""
    reasoning, content, ((_, arguments),) = parse(layout(schema, **fields), [text])
    assert not reasoning and not content
    return json.loads(arguments)
