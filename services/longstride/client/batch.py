"""The work of `generate_batch`: one streamed call for each prompt, sent through a Window."""

import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Any

from grpc import StatusCode

from longstride.client.errors import RequestError
from longstride.client.prompts import list_prompts
from longstride.client.results import Chunk, Failure, Result, join_chunks
from longstride.client.window import TryLater, Window, count_outputs
from longstride.rpc.messages import Options, Prompt, build_request

log = logging.getLogger(__name__)


class Batch:
    """The prompts of a batch, each with its options."""

    def __init__(
        self, prompts: Iterable[Prompt], options: Options, per_prompt: Sequence[Options] | None
    ) -> None:
        """Raise TypeError or ValueError for a mistake that is not one prompt's alone."""
        self._prompts = list_prompts(prompts)
        self._shared = {"return_prompt_token_ids": True, **options}
        self._own = [Options()] * len(self._prompts) if per_prompt is None else list(per_prompt)
        try:
            build_request("", options)
        except TypeError as error:
            raise TypeError(f"{error} (values that differ by prompt go in per_prompt)") from None
        if not all(isinstance(own, Mapping) for own in self._own):
            raise TypeError("per_prompt must be a list of dicts, such as [{'seed': 1}, ...]")
        if len(self._own) != len(self._prompts):
            sizes = f"{len(self._own)} entries for {len(self._prompts)} prompts"
            raise ValueError(f"per_prompt has {sizes}")
        if unknown := set().union(*self._own) - Options.__annotations__.keys():
            raise TypeError(f"unknown options in per_prompt: {', '.join(sorted(unknown))}")

    async def run(
        self, stream: Callable[..., AsyncIterator[Chunk]], window: Window
    ) -> list[Result]:
        """Return a result for each prompt, in order. `stream` is that of an AsyncClient."""
        indices = range(len(self._prompts))
        results: dict[int, Result] = {}

        async def send(index: int) -> Result:
            chunks = []
            try:
                async for chunk in stream(self._prompts[index], **self._options(index)):
                    chunks.append(chunk)
                    if chunk.finish_reason:
                        window.finish_output(index)
            except RequestError as error:
                if error.retryable:
                    raise TryLater(str(error)) from error
                return self._failed(index, error)
            except (TypeError, ValueError) as error:  # The request could not be built.
                return self._failed(index, RequestError(StatusCode.INVALID_ARGUMENT, str(error)))
            return join_chunks(chunks)

        def record(index: int, result: Result) -> bool:
            results[index] = result
            return result.error is None

        try:
            await window.run([count_outputs(self._options(i)) for i in indices], send, record)
        except TryLater as refusal:
            assert isinstance(refusal.__cause__, RequestError)
            message = f"the server accepted nothing within retry_seconds: {refusal}"
            error = RequestError(refusal.__cause__.code(), message)
            results |= {i: self._failed(i, error) for i in indices if i not in results}
        ordered = [results[index] for index in indices]
        if failures := [result.error for result in ordered if result.error]:
            log.warning(
                "%d of %d prompts have no output; %s", len(failures), len(indices), failures[0]
            )
        return ordered

    def _options(self, index: int) -> dict[str, Any]:
        options = self._shared | self._own[index]
        if options.get("request_id") and "request_id" not in self._own[index]:
            options["request_id"] = f"{options['request_id']}-{index}"
        return options

    def _failed(self, index: int, error: RequestError) -> Result:
        failure = Failure(index, self._prompts[index], error.code().name, str(error))
        return Result(error=failure, request_id=error.request_id)
