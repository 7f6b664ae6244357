"""Structured output: compiles a request's output format and tools to an llguidance grammar.

`grammars.py` and `compiler.py` run in the router. The grammar is written in a separate process,
`compiler_process.py`, starting from `reply_grammar.py`.
"""
