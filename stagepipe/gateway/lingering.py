"""Remembers which results clients are about to fetch, so that a shutdown can wait for them."""

import time
from collections import OrderedDict

from stagepipe.protocol.jobs import JobRecord, JobState

_NEXT_POLL_S = 10.0
"""Twice the longest pause that the server asks a polling client to make."""
_DOWNLOAD_S = 2.0
"""For a client that has heard of its job's end."""


class ExpectedClients:
    """Tracks until when a client is expected back for each job."""

    def __init__(self) -> None:
        self._until: OrderedDict[str, float] = OrderedDict()

    @property
    def wait_s(self) -> float:
        return max(self._until.values(), default=0.0) - time.monotonic()

    def note_look(self, record: JobRecord) -> None:
        """A client has been told the job's state."""
        now = time.monotonic()
        self._until.pop(record.id, None)
        if record.state is JobState.COMPLETED or not record.state.ended:
            self._until[record.id] = now + (_DOWNLOAD_S if record.state.ended else _NEXT_POLL_S)
        while self._until and next(iter(self._until.values())) < now:
            self._until.popitem(last=False)

    def note_download(self, record: JobRecord) -> None:
        if record.request.n > 1:  # It will want the other outputs too.
            self.note_look(record)
        else:
            self.forget(record)

    def forget(self, record: JobRecord) -> None:
        self._until.pop(record.id, None)
