"""Defines every key of a stage config. docs/configuration.md explains them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stagepipe.protocol.connectors import ConnectorChoice
from stagepipe.protocol.policies import MAX_REPLICAS, Autoscale, Order, Routing
from stagepipe.protocol.request import Count, Limits, Seconds, Settings
from stagepipe.protocol.to_worker import DtypeName, Numerics, Parallel

Text = Annotated[str, Meta(min_length=1, extra={"expected": "text that is not empty"})]
Device = Text | Annotated[int, Meta(ge=0)]
Duration = Annotated[float, Meta(ge=0, le=1e9)]
StageName = Annotated[
    str,
    Meta(
        pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,39}\Z",
        extra={"expected": "a letter followed by up to 39 letters, digits, '_' and '-'"},
    ),
]
Origin = Annotated[
    str, Meta(pattern=r"^(\*|https?://[^/\s]+/?)\Z", extra={"expected": "an origin such as https://app.example.com"})
]
BaseUrl = Annotated[
    str, Meta(pattern=r"^https?://[^/\s?#]+[^\s?#]*\Z", extra={"expected": "a URL such as https://video.example.com"})
]
Host = Annotated[str, Meta(pattern=r"^[^/@*\s]+\Z", extra={"expected": "HOST or HOST:PORT, with no scheme"})]


class InputConfig(Struct, frozen=True, kw_only=True):
    """Holds the keys of the edge into a pool."""

    connector: ConnectorChoice = "auto"
    credits: Annotated[int, Meta(ge=1, le=256)] = 2
    max_bytes: Annotated[int, Meta(ge=1, le=2**36)] | None = None


class StageConfig(Struct, frozen=True, kw_only=True):
    """Holds the keys of one pool."""

    name: StageName
    uses: Text | Annotated[list[Text], Meta(min_length=1)]
    replicas: Annotated[int, Meta(ge=0, le=MAX_REPLICAS)] | None = None
    devices: Device | Annotated[list[Device], Meta(min_length=1)] = "auto"
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    dtype: DtypeName = "auto"
    max_batch: Annotated[int, Meta(ge=1, le=64)] = 1
    parallel: Parallel = Parallel()
    input: InputConfig = InputConfig()
    routing: Routing = "least_loaded"
    autoscale: Autoscale | None = None
    resources: dict[str, Annotated[float, Meta(gt=0, le=1e9)]] = {}
    options: dict[str, Any] = {}

    @property
    def stage_names(self) -> tuple[str, ...]:
        return (self.uses,) if isinstance(self.uses, str) else tuple(self.uses)

    @property
    def credits(self) -> int:
        """`input.credits` counts a whole batch as one."""
        return self.input.credits + self.max_batch - 1

    @property
    def is_cpu_only(self) -> bool:
        return set(self.devices if isinstance(self.devices, list) else [self.devices]) == {"cpu"}


class Timeouts(Struct, frozen=True, kw_only=True):
    """Holds the keys under `timeouts`."""

    download_s: Seconds = 4 * 3600.0
    load_s: Seconds = 900.0
    heartbeat_s: Seconds = 10.0
    step_s: Seconds = 600.0
    shutdown_grace_s: Duration = 15.0
    shutdown_checkpoint_s: Duration = 10.0


class Recovery(Struct, frozen=True, kw_only=True):
    """Holds the keys under `recovery`."""

    checkpoints: bool = True
    checkpoint_interval_s: Duration = 2.0
    max_crashes: Count = 3
    run_on_new_weights: bool = False


class Scheduling(Struct, frozen=True, kw_only=True):
    """Holds the keys under `scheduling`."""

    order: Order = "shortest_first"
    ageing: Annotated[float, Meta(ge=0.001, le=1000)] = 0.25
    max_paused_jobs: Annotated[int, Meta(ge=0, le=10_000)] = 16


class Cache(Struct, frozen=True, kw_only=True):
    """Holds the keys under `cache`."""

    max_bytes: Annotated[int, Meta(ge=0, le=2**50)] = 256 * 2**20


class Retention(Struct, frozen=True, kw_only=True):
    """Holds the keys under `retention`."""

    max_age_s: Seconds = 7 * 24 * 3600.0
    max_bytes: Count = 20 * 2**30


class AdapterConfig(Struct, frozen=True, kw_only=True):
    """Holds the keys of one listed adapter."""

    path: Text | dict[str, Text]
    """A file, a PEFT folder or `OWNER/REPO/FILE` on the hub; or one of those for each expert."""
    defaults: Settings = Settings()
    merge: bool = False


class LoraConfig(Struct, frozen=True, kw_only=True):
    """Holds the keys under `lora`."""

    adapters: dict[str, Text | dict[str, Any]] = {}
    """By name: an AdapterConfig, or only its `path`. The catalogue tells them apart, since both can be mappings."""
    folders: list[Text] = []


class AccessConfig(Struct, frozen=True, kw_only=True):
    """Holds the keys under `access`."""

    api_key_file: Text | None = None
    admin_key_file: Text | None = None
    tenants_file: Text | None = None
    allowed_origins: list[Origin] = []
    image_hosts: list[Host] = []


class StoreConfig(Struct, frozen=True, kw_only=True):
    """Holds the keys under `store`."""

    database: Text | None = None
    files: Text | None = None
    lease_s: Annotated[float, Meta(ge=1, le=3600)] = 15.0
    redirect: bool = False


class Webhooks(Struct, frozen=True, kw_only=True):
    """Holds the keys under `webhooks`."""

    hosts: list[Host] = []
    secret_file: Text | None = None


class Http(Struct, frozen=True, kw_only=True):
    """Holds the keys under `http`."""

    max_connections: Count = 10_000
    max_buffered_bytes: Count = 2**30
    read_timeout_s: Seconds = 30.0
    idle_timeout_s: Seconds = 620.0
    """A load balancer must be the one to close, and the most patient ones wait for ten minutes."""


class Chat(Struct, frozen=True, kw_only=True):
    """Holds the keys under `chat`."""

    content: Literal["parts", "markdown"] = "parts"


class Cluster(Struct, frozen=True, kw_only=True):
    """Holds the keys under `cluster`."""

    listen: Text | None = None
    key_file: Text | None = None
    ray_address: Text = "auto"


class Config(Struct, frozen=True, kw_only=True):
    """Holds a whole config, as it was written."""

    model: Text | None = None
    revision: Text | None = None
    weights: dict[str, Text] = {}
    pipeline: (
        Annotated[str, Meta(pattern=r"^[A-Za-z]\w*\Z", extra={"expected": "the name of a Diffusers class"})] | None
    ) = None
    served_name: Text | None = None
    aliases: list[Text] = []
    numerics: Numerics = "fast"
    memory: Literal["auto", "manual"] = "auto"
    defaults: Settings = Settings()
    limits: Limits = Limits()
    lora: LoraConfig = LoraConfig()
    access: AccessConfig = AccessConfig()
    http: Http = Http()
    chat: Chat = Chat()
    public_url: BaseUrl | None = None
    webhooks: Webhooks = Webhooks()
    scheduling: Scheduling = Scheduling()
    cache: Cache = Cache()
    timeouts: Timeouts = Timeouts()
    recovery: Recovery = Recovery()
    retention: Retention = Retention()
    store: StoreConfig = StoreConfig()
    launcher: Literal["local", "ray"] = "local"
    cluster: Cluster = Cluster()
    stages: Annotated[list[StageConfig], Meta(min_length=1)]

    @property
    def spans_hosts(self) -> bool:
        return self.launcher == "ray" or self.cluster.listen is not None
