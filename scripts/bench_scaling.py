"""Throughput of the synthetic preset with one denoiser, and after scaling it to four on the running server."""

import tempfile
import time

import click

from tests.support.server import Server, wait_for

STEP_MS, STEPS, JOBS_PER_DENOISER = 50, 10, 20


def throughput(server: Server, denoisers: int) -> float:
    """Jobs a second, from the first submission to the last result."""
    server.post("/admin/stages/denoiser/scale", json={"replicas": denoisers}).raise_for_status()
    wait_for(lambda: [worker["state"] for worker in server.workers("denoiser")] == ["ready"] * denoisers)
    began = time.perf_counter()
    jobs = [server.submit(num_inference_steps=STEPS) for _ in range(JOBS_PER_DENOISER * denoisers)]
    wait_for(lambda: not any(server.status()["jobs"].values()))
    elapsed = time.perf_counter() - began
    assert all(server.job(job)["status"] == "completed" for job in jobs)
    return len(jobs) / elapsed


@click.command(help=__doc__)
def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder, "synthetic", f"stages.denoiser.options.step_ms={STEP_MS}") as server,
    ):
        one, four = throughput(server, 1), throughput(server, 4)
    click.echo(f"1 denoiser: {one:.2f} jobs a second; 4 denoisers: {four:.2f}; {four / one:.2f}x")


if __name__ == "__main__":
    main()
