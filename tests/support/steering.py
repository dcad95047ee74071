"""The test's side of the stages in `stages.py`: holding a step, planting a fault, counting steps."""

from tests.support.server import wait_for

POOLS = ("encoder", "denoiser", "decoder")


def steered(family):
    """Settings that swap a preset's stages for their steerable twins."""
    module = "synthetic_stages" if family == "synthetic" else "stages"
    return [f"stages.{pool}.uses=tests.support.{module}:{family.title()}{pool.title()}" for pool in POOLS]


class Steering:
    def __init__(self, folder):
        self.folder = folder

    def plant(self, fault, pool, seed, step=0):
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / f"fault.{pool}.{seed}.{step}").write_text(fault)

    def hold(self, pool, seed, step=0):
        self.plant("hold", pool, seed, step)

    def clear(self):
        for path in self.folder.glob("fault.*"):
            path.unlink(missing_ok=True)

    def steps(self, pool, job):
        """The index of every step that was begun, in order."""
        path = self.folder / "steps"
        rows = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
        return [int(row[2]) for row in rows if row[:2] == [pool, job] and len(row) == 3]

    def wait_until_at(self, pool, job, step=0):
        wait_for(lambda: step in self.steps(pool, job), what=f"{pool} to reach step {step}")
