"""Turns the options of a launch line, in our spelling or in vLLM's or SGLang's, into Config fields.

table.py says what becomes of each flag, and translate.py applies it for the CLI and for `launch`.
"""
