"""Scripts a model's replies behind a real router, and checks text against the job's grammar."""

import json

import llguidance.hf
from llguidance import LLMatcher

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock", "description": "Tells the time"}},
]


class ScriptedModel:
    """A server from the router's test harness, with the tokenizer of its model."""

    def __init__(self, server, tokenizer):
        self.server, self.tokenizer = server, tokenizer
        self.ll_tokenizer = llguidance.hf.from_tokenizer(tokenizer, slices=[])

    def ids(self, text):
        return [*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_token_id]

    def chat(self, reply, **options):
        """Send a chat request that the model answers with `reply`, and return the choice."""
        self.server.scheduler.runs = [self.ids(reply)]
        return self.server.chat(**options).choices[0]

    def prompt(self):
        return self.tokenizer.decode(list(self.server.job.prompt))

    def allows(self, text):
        """Return whether the last job's grammar lets the model write `text` and stop."""
        job, ids = self.server.job, self.ids(text)
        if job.HasField("grammar_start_token"):
            ids = ids[ids.index(job.grammar_start_token) + 1 :]
        matcher = LLMatcher(self.ll_tokenizer, job.grammar, log_level=0)
        assert not matcher.is_error()
        for token in ids:
            if not matcher.compute_logit_bias()[token]:
                return False
            matcher.consume_token(token)
        return True


def tool_calls(message):
    """Return the name and the parsed arguments of each call in an OpenAI message."""
    return [
        (call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls
    ]
