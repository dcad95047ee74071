"""Shows a job on its way: its revised prompt, and previews, so few that watching hardly slows it."""

import logging
import time
from collections.abc import Callable, Sequence

from stagepipe.media.pictures import encode_picture
from stagepipe.protocol.from_worker import Preview, Text
from stagepipe.stages.base import Job
from stagepipe.worker.failures import breaks_the_device
from stagepipe.worker.stage_runner import StageRunner, StepResult

logger = logging.getLogger(__name__)

_COST_SHARE = 0.1
_AT_LEAST = 4
"""One in each quarter of the steps, whatever it costs."""


class PreviewSender:
    """Sends the live output of one task."""

    def __init__(self, runner: StageRunner, attempt: int, send: Callable[[Preview | Text], None]) -> None:
        self._runner = runner
        self._attempt = attempt
        self._send = send
        self._due_at = 0.0
        self._quarter = 0
        self._text = Text(attempt, "")
        self._has_failed = False

    def offer(self, jobs: Sequence[Job], result: StepResult, is_watched: bool) -> None:
        """A job does not need its previews, so one that fails only ends them."""
        try:
            self._offer(jobs, result, is_watched and not self._has_failed)
        except Exception as error:
            if breaks_the_device(error):
                raise
            self._has_failed = True
            logger.warning("no more previews, because one failed", exc_info=error, extra={"job": jobs[0].id})

    def _offer(self, jobs: Sequence[Job], result: StepResult, is_watched: bool) -> None:
        job, stage, text = jobs[result.stage_index], self._runner.stages[result.stage_index].stage, self._text
        if job.revised_prompt is not None:  # Every pool says it, since the front process may have restarted.
            text = Text(self._attempt, job.revised_prompt, is_whole=True)
        elif is_watched and not result.last and (so_far := stage.text_so_far(job, result.state)):
            text = Text(self._attempt, so_far)
        if text != self._text:
            self._text = text
            self._send(text)
        if is_watched:
            self._offer_picture(jobs, result)

    def _offer_picture(self, jobs: Sequence[Job], result: StepResult) -> None:
        began, quarter = time.monotonic(), _AT_LEAST * result.step // result.steps
        if began < self._due_at and quarter == self._quarter:
            return
        if (picture := self._runner.preview(jobs, result)) is not None:
            png = encode_picture(picture.cpu().numpy(), "png")
            self._send(Preview(self._attempt, png, picture.shape[1], picture.shape[0]))
            self._due_at, self._quarter = began + (time.monotonic() - began) / _COST_SHARE, quarter
