"""/v1/audio/generate: sound alone."""

from aiohttp import web
from msgspec import Struct

from stagepipe.engine.engine import Engine
from stagepipe.errors import RequestError
from stagepipe.gateway.parsing.bodies import read_fields
from stagepipe.gateway.parsing.fields import parse_request, take_fields
from stagepipe.gateway.parsing.schemas import AudioBody, SoundFormat
from stagepipe.gateway.responses import results, views
from stagepipe.gateway.routes.route import Route
from stagepipe.protocol.request import FORMATS


class _OwnNames(Struct):
    """This route's names for `prompt` and `output_format`, which work too."""

    input: str | None = None
    response_format: SoundFormat | None = None


class AudioRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def routes(self) -> list[Route]:
        sounds = [views.MEDIA_TYPES[name] for name in FORMATS["audio"]]
        return [Route("POST", "/v1/audio/generate", self.generate, "Make a sound", None, sounds, AudioBody)]

    async def generate(self, request: web.Request) -> web.Response:
        fields = await read_fields(request, self._engine.plan.config.limits.max_upload_bytes)
        own = take_fields(fields, _OwnNames)
        if own.input is not None:
            fields["prompt"] = own.input
        if own.response_format:
            fields["output_format"] = own.response_format
        try:
            return await self._answer(request, fields)
        except RequestError as error:
            if error.param != "prompt":
                raise
            raise RequestError("input" + str(error).removeprefix("prompt"), param="input", code=error.code) from None

    async def _answer(self, request: web.Request, fields: dict[str, object]) -> web.Response:
        submission = (await parse_request(fields, "audio", [], self._engine)).submission
        results.refuse_trajectory(submission.request)
        results.refuse_several_files(submission.request, "use /v1/chat/completions")
        async with results.client_job(self._engine, request, submission) as job:
            return results.file_reply(await results.succeeded(job))
