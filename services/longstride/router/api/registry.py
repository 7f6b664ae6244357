"""The HTTP APIs that the router serves."""

from longstride.router.api.anthropic_messages import MessagesApi
from longstride.router.api.base import HttpApi
from longstride.router.api.openai_chat import ChatApi
from longstride.router.api.openai_completions import CompletionsApi
from longstride.router.api.openai_models import ModelsApi
from longstride.router.api.openai_responses import ResponsesApi
from longstride.router.api.tokenize import TokenizeApi

# The first is the default: it reads the key and writes the error of a request that no API's route
# takes, such as one with an unknown path or with malformed HTTP.
HTTP_APIS: list[type[HttpApi]] = [
    ChatApi,
    CompletionsApi,
    ResponsesApi,
    MessagesApi,
    ModelsApi,
    TokenizeApi,
]
