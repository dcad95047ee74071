"""Real PostgreSQL, a real S3 server (SeaweedFS) and a real proxy (HAProxy), all on loopback."""

import atexit
import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions
import msgspec
import psutil
import psycopg
import pytest
import requests

from tests.support.server import ROOT, Server, free_port, wait_for
from tests.support.steering import Steering

BUCKET, ACCESS_KEY, SECRET_KEY = "videos", "tests", "an-s3-secret-for-tests"
_HEADER_AT = 28
"""In a checkpoint, after its magic, version, header length and checksum."""


def program(name):
    """`.ci/run` installs them all, and there a missing one is an error."""
    debians = ":".join(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
    if found := shutil.which(name, path=f"{os.environ['PATH']}:{debians}:/usr/sbin"):
        return Path(found).resolve()
    assert not os.environ.get("STAGEPIPE_TEST_NEEDS_SERVICES"), f"{name} is not installed"
    return pytest.skip(f"needs the program {name}; .ci/run shows how to install it")


class Service:
    """Runs one program in a temporary folder, until the tests' process exits."""

    def __init__(self, name):
        self.folder, self.port, self.process = Path(tempfile.mkdtemp(prefix=f"{name}-")), free_port(), None
        atexit.register(self.close)

    def spawn(self, command, **options):
        with (self.folder / "log").open("ab") as log:
            self.process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=self.folder, **options)
        wait_for(self._is_up, 120, type(self).__name__)

    def _is_up(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
        return self.answers()

    def stop(self, how=signal.SIGKILL):
        if self.process and self.process.poll() is None:
            self.process.send_signal(how)
            self.process.wait()

    def close(self):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)


class Postgres(Service):
    def __init__(self):
        self._programs = program("initdb").parent
        super().__init__("postgres")
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._user:
            shutil.chown(self.folder, self._user)
        command = [self._programs / "initdb", "--no-sync", "--auth=trust", "-U", "tests", "-E", "UTF8", "data"]
        subprocess.run([*command, "--locale=C"], check=True, capture_output=True, cwd=self.folder, user=self._user)
        self.start()

    def start(self):
        settings = ["-h", "127.0.0.1", "-p", self.port, "-k", "", "-c", "dynamic_shared_memory_type=mmap"]
        if "PYTEST_CURRENT_TEST" in os.environ:  # After a crash it would sync every test's database, for seconds.
            settings += ["-c", "fsync=off"]
        self.spawn([self._programs / "postgres", "-D", "data", *settings], user=self._user)

    def stop(self, how=signal.SIGQUIT):
        """As a crash would: with no checkpoint, and no word to its clients."""
        super().stop(how)

    def url(self, database="postgres"):
        return f"postgresql://tests@127.0.0.1:{self.port}/{database}"

    def answers(self):
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True
        return False


class S3(Service):
    def __init__(self):
        self._program = program("weed")
        super().__init__("s3")
        self.url = f"http://127.0.0.1:{self.port}"
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = [f"-{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
        flags = [f"{flag}={free_port()}" for flag in (*ports, "-s3.port.grpc")]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
        flags += ["-master.raftHashicorp", "-master.electionTimeout=1s", "-master.volumeSizeLimitMB=256"]
        flags += ["-volume.max=32", "-volume.minFreeSpace=100MiB", f"-dir={self.folder}"]
        flags += [f"-{part}.localSocket={self.folder}/{part}.sock" for part in ("filer", "s3")]
        self.client = boto3.client(
            "s3",
            endpoint_url=self.url,
            region_name="us-east-1",
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
        )
        self.spawn([self._program, "server", "-s3", f"-s3.port={self.port}", "-s3.config=s3.json", *flags])

    def answers(self):
        with contextlib.suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=BUCKET)
            return self.client.put_object(Bucket=BUCKET, Key="up", Body=b"up")
        return False


class Proxy(Service):
    """HAProxy with the config of examples/deploy, and only its addresses changed."""

    def __init__(self, servers, patience_s=600):
        command = [program("haproxy"), "-db", "-f", "haproxy.cfg"]
        super().__init__("proxy")
        self.url = f"http://127.0.0.1:{self.port}"
        text = re.sub(r"resolvers containers\n.*\n", "", (ROOT / "examples/deploy/haproxy.cfg").read_text())
        for name, server in zip(("one", "two"), servers, strict=True):
            text = re.sub(f"{name}:8000.*", f"127.0.0.1:{server.port}", text)
        text = text.replace("bind :8000", f"bind 127.0.0.1:{self.port}").replace("10m", f"{patience_s}s")
        (self.folder / "haproxy.cfg").write_text(f"global\n    maxconn 1000\n{text}")
        self.spawn(command)

    def answers(self):
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{self.url}/ready", timeout=10).ok
        return False


postgres, s3 = cache(Postgres), cache(S3)


class SharedStore:
    """An empty database and an empty prefix, with what a server needs to use them."""

    def __init__(self):
        self.postgres, self.s3, self.name = postgres(), s3(), f"t{secrets.token_hex(6)}"
        with psycopg.connect(self.postgres.url(), autocommit=True) as db:
            db.execute(f"CREATE DATABASE {self.name}")
        self.database, self.files = self.postgres.url(self.name), f"s3://{BUCKET}/{self.name}"
        self.settings = [f"store.database={self.database}", f"store.files={self.files}"]
        self.env = {
            "AWS_ENDPOINT_URL": self.s3.url,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @staticmethod
    @cache
    def of(state_folder):
        """Servers that would use one state folder get one store."""
        return SharedStore()

    def server(self, folder, name, *settings, config="synthetic", env=None, **options):
        """The servers of one `folder` are steered together, and log their steps in one file."""
        env = self.env | {"STAGEPIPE_TEST_FOLDER": str(folder)} | (env or {})
        server = Server(folder / name, config, *self.settings, *settings, env=env, **options)
        server.steering = Steering(folder)
        return server

    def rows(self, statement, *values):
        with psycopg.connect(self.database, autocommit=True) as db:
            cursor = db.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else []

    def objects(self, job=""):
        pages = self.s3.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{self.name}/{job}")
        return [entry["Key"].partition("/")[2] for page in pages for entry in page.get("Contents", ())]

    def uploaded_step(self, job):
        """How many denoising steps lie behind the checkpoint that the job's record names."""
        ((record,),) = self.rows("SELECT record FROM stagepipe_jobs WHERE id = %s", job)
        name = (json.loads(record).get("saved") or {}).get("files", {}).get(f"checkpoints/{job}.denoiser")
        if name is None:
            return 0
        try:
            data = self.s3.client.get_object(Bucket=BUCKET, Key=f"{self.name}/{name}")["Body"].read()
        except self.s3.client.exceptions.NoSuchKey:  # It has ended since.
            return 0
        length = int.from_bytes(data[_HEADER_AT - 12 : _HEADER_AT - 4], "little")
        return msgspec.msgpack.decode(data[_HEADER_AT : _HEADER_AT + length])["step"]


def signal_all(server, how):
    for process in [server.process, *server.descendants()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(how)


def lose_host(server):
    server.kill_all()
    shutil.rmtree(server.state)
