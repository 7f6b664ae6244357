"""What is served: OpenAI's `GET /v1/models`, and vLLM's `GET /version`."""

import time
from collections.abc import Mapping

from longstride.router.api.base import GetRoute, Json
from longstride.router.api.openai_base import OpenAiApi
from longstride.router.router import Router
from longstride.version import package_version


class ModelsApi(OpenAiApi):
    """Lists the one model that is served, under each of its names."""

    def __init__(self, router: Router) -> None:
        super().__init__(router)
        self._created, self._version = int(time.time()), package_version()

    def routes(self) -> list[GetRoute]:
        return [
            GetRoute("/v1/models", self._list),
            GetRoute("/v1/models/{name:.+}", self._get),
            GetRoute("/version", lambda _: {"version": self._version}),
        ]

    def _list(self, _: Mapping[str, str]) -> Json:
        return {"object": "list", "data": list(map(self._model, self.router.config.model_names))}

    def _get(self, variables: Mapping[str, str]) -> Json:
        self.check_model(variables["name"])
        return self._model(variables["name"])

    def _model(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "longstride",
            "max_model_len": self.router.model().max_model_len,
        }
