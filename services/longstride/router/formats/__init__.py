"""The formats in which models write reasoning and tool calls.

`base.py` has the interface, `registry.py` lists the formats, and each format has one file. The
grammar compiler's process imports the formats too, so they import neither gRPC nor protobuf.
"""
