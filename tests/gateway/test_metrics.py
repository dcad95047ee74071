"""/metrics, and the dashboard and rules that read it."""

import json
import re
import shutil
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import ROOT, wait_for

ALERTS = ROOT / "examples/monitoring/alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((ROOT / "examples/monitoring/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


def promtool(*arguments, text=None):
    if not shutil.which("promtool"):
        pytest.skip("needs promtool, which comes with Prometheus")
    done = subprocess.run(["promtool", *map(str, arguments)], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_counters_follow_a_job_through_a_crash(synthetic):
    counted = {
        ("jobs_total", ("outcome", "completed")): 1,
        ("jobs_total", ("outcome", "failed")): 1,
        ("job_duration_seconds_count",): 1,
        ("worker_restarts_total", ("stage", "denoiser")): 1,
        ("retries_total", ("cause", "worker_crashed")): 1,
        ("resumes_total", ("stage", "denoiser")): 1,
        ("queue_wait_seconds_count", ("stage", "denoiser")): 2,
        ("stage_duration_seconds_count", ("stage", "decoder")): 1,
        ("step_duration_seconds_count", ("stage", "denoiser")): 6,
        ("transfer_bytes_total", ("stage", "denoiser")): 1024,
    }

    def read():
        return {(name, *labels): synthetic.metric(name, **dict(labels)) for name, *labels in counted}

    before, busy_s = read(), synthetic.metric("busy_seconds_total")
    synthetic.steering.hold("denoiser", seed=1, step=1)
    job = synthetic.submit(num_inference_steps=6)
    wait_for(lambda: any(synthetic.state.glob("checkpoints/*")) and 1 in synthetic.steering.steps("denoiser", job))
    synthetic.kill_worker("denoiser")
    synthetic.steering.clear()
    synthetic.steering.plant("raise", "encoder", seed=2)
    assert synthetic.content(job) and synthetic.sync(seed=2).status_code == 500
    assert {key: value - before[key] for key, value in read().items()} == counted
    assert synthetic.metric("busy_seconds_total") > busy_s
    for name in ("transfer_seconds_total", "peak_memory_bytes", "resident_memory_bytes"):
        assert synthetic.metric(name, stage="decoder") > 0
    assert job not in synthetic.get("/metrics").text


def test_every_metric_and_label_that_the_dashboard_and_the_rules_use_exists(synthetic):
    samples = [s for family in text_string_to_metric_families(synthetic.get("/metrics").text) for s in family.samples]
    assert all(sample.name.startswith("stagepipe_") for sample in samples)
    text = "\n".join([*QUERIES, *(rule["expr"] for rule in RULES), json.dumps(DASHBOARD["templating"])])
    used = re.findall(r"(stagepipe_\w+)(\{[^}]*\})?", text)
    assert len(used) > 30
    for name, matchers in used:
        labels = dict(re.findall(r'(\w+)="(\w+)"', matchers)).items()
        assert any(sample.name == name and sample.labels.items() >= labels for sample in samples), name + matchers


def test_the_guide_explains_every_alert_and_metric(synthetic):
    guide = (ROOT / "docs/operations.md").read_text()
    metrics = re.findall(r"# TYPE stagepipe_(?!process_)(\w+)", synthetic.get("/metrics").text)
    assert [name for name in [*metrics, *(rule["alert"] for rule in RULES)] if f"`{name}`" not in guide] == []


def test_promtool_accepts_the_metrics_the_rules_and_the_dashboards_queries(synthetic, tmp_path):
    promtool("check", "metrics", text=synthetic.get("/metrics").text)
    rules = [{"record": f"q{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(QUERIES)]
    (tmp_path / "queries.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", ALERTS, tmp_path / "queries.yaml")
