"""Serves /v1/audio/generate."""

from aiohttp import web

from stagepipe.errors import RequestError
from stagepipe.gateway.parsing.fields import read_request
from stagepipe.gateway.parsing.schemas import AudioBody
from stagepipe.gateway.registry import ModelRegistry
from stagepipe.gateway.responses import results, views
from stagepipe.gateway.routes.route import Route
from stagepipe.protocol.request import FORMATS


class AudioRoutes:
    """Handles requests for sound alone."""

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def routes(self) -> list[Route]:
        sounds = [views.MEDIA_TYPES[name] for name in FORMATS["audio"]]
        return [Route("POST", "/v1/audio/generate", self.generate, "Make a sound", None, sounds, AudioBody)]

    async def generate(self, request: web.Request) -> web.Response:
        try:
            return await self._answer(request)
        except RequestError as error:
            if error.param != "prompt":
                raise
            raise RequestError("input" + str(error).removeprefix("prompt"), param="input", code=error.code) from None

    async def _answer(self, request: web.Request) -> web.Response:
        parsed = await read_request(request, AudioBody, self._models)
        submission = parsed.submission
        results.refuse_trajectory(submission.request)
        results.refuse_several_files(submission.request, "use /v1/chat/completions")
        async with results.client_job(parsed.engine, request, submission) as job:
            return results.file_reply(await results.succeeded(job))
