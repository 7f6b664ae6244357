"""Tokenizer, chat template and detokenizer."""
