"""Gets the clip of an earlier job, which a request names by its id in place of an upload."""

from dataclasses import dataclass
from typing import Any

from stagepipe.engine import Engine, JobHandle
from stagepipe.errors import RequestError
from stagepipe.gateway.parsing.bodies import parse_json
from stagepipe.gateway.parsing.budget import BodyBuffer
from stagepipe.gateway.registry import ModelRegistry
from stagepipe.gateway.responses.replies import HttpError


@dataclass(frozen=True)
class SourceClip:
    """Points to the first output of a completed job."""

    param: str
    engine: Engine
    job: JobHandle

    @property
    def missing_fps(self) -> int | None:
        """The frame rate, if the file itself does not give it."""
        record = self.job.record
        return record.files[0].fps if record.request.output_format == "npy" else None

    async def read(self, buffer: BodyBuffer, limit: int) -> bytes:
        """It is held to the limit and the budget of an upload."""
        record = self.job.record
        if (nbytes := record.files[0].nbytes) > limit:
            message = f"{self.param}: the clip has {nbytes} bytes; the limit is {limit} (limits.max_upload_bytes)"
            raise RequestError(message, param=self.param, code="invalid_video")
        await self.job.fetch(record.file_name("output"))
        try:
            return await buffer.process(self.job.path_of(record.file_name("output")).read_bytes, nbytes)
        except FileNotFoundError:
            raise HttpError(404, "file_not_found", "the clip is no longer stored", self.param) from None


async def find_source(fields: dict[str, Any], models: ModelRegistry) -> SourceClip | None:
    for name in ("video", "video_reference"):
        value = fields.get(name)
        if isinstance(value, str) and value[:64].lstrip().startswith("{"):
            value = parse_json(value, name)
        if isinstance(value, dict) and isinstance(value.get("id"), str):
            engine, job = await models.find_job("video", value["id"])
            job.require_confirmed()
            if job.record.failure or not job.record.files:
                problem = "has failed, so it has no clip" if job.record.failure else "is not completed yet"
                raise RequestError(f"{name}: {job.record.id} {problem}", param=name, code="invalid_video")
            return SourceClip(name, engine, job)
    return None
