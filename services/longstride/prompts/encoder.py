"""Tokenizes chat prompts exactly as the router does, for commands that run without a router."""

from longstride.errors import SetupError
from longstride.prompts.reading import ChatPrompt, user_prompt
from longstride.router.errors import ApiError, invalid
from longstride.router.limits import check_ids, check_request
from longstride.router.text.model_files import ModelFiles
from longstride.rpc.messages import build_request
from longstride.v1.inference_pb2 import GenerateRequest
from longstride.v1.job_pb2 import Replica

_USER_TEXT = "\x00"  # A placeholder for the user's message. No template contains it.


class PromptEncoder:
    """Applies a model's chat template and tokenizer, with the server's checks."""

    def __init__(self, files: ModelFiles, replica: Replica) -> None:
        assert files.vocabulary
        self._template, self._vocabulary = files.template, files.vocabulary
        self._max_model_len, self._vocab_size = replica.max_model_len, replica.vocab_size
        self.stop_ids = sorted(token for token in files.eos_ids if token < replica.vocab_size)

    def encode(self, prompt: ChatPrompt, max_tokens: int) -> list[int] | None:
        """Return the prompt's token ids, or None if there are more than `max_tokens`.

        Raise ApiError if the server would reject the prompt for another reason.
        """
        request = build_request(prompt.messages, prompt.options)
        check_request(request, self._vocab_size)
        try:
            if self._template:
                ids, _ = self._template.encode(request, self._vocabulary, self._max_model_len)
            else:
                text = _plain_text(request)
                ids = self._vocabulary.encode("prompt", text, self._max_model_len, add_special=True)
        except ApiError as error:
            if error.code == "context_length_exceeded":
                return None
            raise
        if not ids:
            raise invalid("prompt", "has no tokens")
        check_ids("prompt", ids, self._vocab_size)
        return ids if len(ids) <= max_tokens else None

    def encode_text(self, text: str, add_special: bool = False) -> list[int]:
        """Tokenize plain text, without the chat template."""
        ids = self._vocabulary.backend.encode(text, add_special_tokens=add_special).ids
        check_ids("prompt", ids, self._vocab_size)
        return ids

    def ids_around_user_message(self) -> tuple[list[int], list[int]]:
        """Return the token ids that the template puts before and after a single user message."""
        try:
            if not self._template:
                return self.encode_text("", add_special=True), []
            text, _ = self._template.render(build_request(user_prompt(_USER_TEXT).messages, {}))
            if text.count(_USER_TEXT) != 1:
                raise invalid("messages", "must appear once in the chat template's text")
            before, after = map(self.encode_text, text.split(_USER_TEXT))
        except ApiError as error:
            raise SetupError(f"the model cannot write its own prompts: {error}") from error
        return before, after


def _plain_text(request: GenerateRequest) -> str:
    """Join the messages into one text, for a model without a chat template to continue."""
    has_more_than_text = any(turn.tool_calls or turn.reasoning_content for turn in request.messages)
    if has_more_than_text or request.tools or request.chat_template_kwargs:
        problem = "with tools, reasoning or template variables need --chat-template"
        raise invalid("messages", problem)
    return "\n\n".join(turn.content for turn in request.messages)
