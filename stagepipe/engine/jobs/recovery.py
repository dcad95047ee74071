"""Decides whether a job that an earlier run or another server accepted can go on here."""

import logging

from stagepipe.config.plan import Plan
from stagepipe.engine.jobs.tracker import ActiveJob, JobTracker
from stagepipe.engine.served_model import ServedModel
from stagepipe.engine.storage.job_files import JobFiles
from stagepipe.errors import RequestError
from stagepipe.protocol.jobs import Failure, JobRecord

logger = logging.getLogger(__name__)


class JobRecovery:
    """Checks a stored job against today's weights and config, and then schedules it or fails it."""

    def __init__(self, plan: Plan, files: JobFiles, tracker: JobTracker, is_shared: bool) -> None:
        self._runs_on_new_weights = plan.config.recovery.run_on_new_weights
        self._files = files
        self._tracker = tracker
        self._source = "another run" if is_shared else "the last run"

    def resume(self, job: ActiveJob, model: ServedModel) -> None:
        record = job.record
        if not model.has_weights(record.weights):
            if not self._runs_on_new_weights or self._has_begun(record, model):
                message = f"the server was restarted with another model or revision than '{record.model}' had"
                self._tracker.stop(job, Failure("model_changed", message))
                return
            record.warnings.append("the job ran on other weights than the server had when it was accepted")
        record.weights = model.weights
        try:
            record.request, warnings = model.admission.recheck(record.request)
            model.refuse_unfiltered_trajectory(record.request)
        except RequestError as error:
            message = f"the server was restarted with a config that cannot run this job. {error}"
            self._tracker.stop(job, Failure("config_changed", message))
            return
        record.warnings = list(dict.fromkeys([*record.warnings, *warnings]))
        logger.info("carrying on from %s", self._source, extra=record.log_tags)
        self._tracker.schedule(job, model, resume=True)

    def _has_begun(self, record: JobRecord, model: ServedModel) -> bool:
        """Whether it has taken a step in the main pool."""
        main = list(model.facts).index(model.main_pool)
        furthest = max(self._files.crash_history(part).max_progress for part in record.parts)
        saved = (pool for part in record.parts for pool in self._files.checkpointed_pools(part))
        return furthest > (main, 0.0) or any(map(model.is_from_main_pool_on, saved))
