"""The engine runs one pipeline in the front process. Other packages may use only what is exported here."""

from stagepipe.engine.engine import Engine, running_engine
from stagepipe.engine.jobs.handle import JobHandle
from stagepipe.engine.jobs.recent import Span
from stagepipe.engine.jobs.submission import Submission, key_reused
from stagepipe.engine.jobs.subscription import JobSubscription
from stagepipe.engine.memory_fit import fitted
from stagepipe.engine.replicas.launcher import describe_exit, thread_variables
from stagepipe.engine.storage.copying import copy_state
from stagepipe.engine.storage.job_store import JobQuery
from stagepipe.engine.telemetry.card import Card
from stagepipe.engine.telemetry.devices import DeviceList, devices_of
from stagepipe.engine.telemetry.gauges import metrics_of
from stagepipe.engine.telemetry.status import Health, HealthState, StageHealth, Status

__all__ = [
    "Card",
    "DeviceList",
    "Engine",
    "Health",
    "HealthState",
    "JobHandle",
    "JobQuery",
    "JobSubscription",
    "Span",
    "StageHealth",
    "Status",
    "Submission",
    "copy_state",
    "describe_exit",
    "devices_of",
    "fitted",
    "key_reused",
    "metrics_of",
    "running_engine",
    "thread_variables",
]
