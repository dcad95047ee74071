"""Three stages in Ray Serve, a process each, on the port given as the argument."""

import signal
import sys

from scripts.bench.peers import ray_cluster, work


def main(port: int) -> None:
    ray_cluster.start()
    from ray import serve
    from starlette.requests import Request
    from starlette.responses import Response

    # Its default of five requests at a time, and a log line for each, would hold it back.
    deployment = serve.deployment(max_ongoing_requests=1000, ray_actor_options={"num_cpus": 0})
    logging = {"enable_access_log": False, "log_level": "WARNING"}

    @deployment
    class Decoder:
        async def __call__(self, ref: work.Parcel) -> bytes:
            return work.decode(ref)

    @deployment
    class Denoiser:
        def __init__(self, decoder: serve.handle.DeploymentHandle) -> None:
            self._decoder = decoder

        async def __call__(self, ref: work.Parcel) -> bytes:
            return await self._decoder.remote(work.denoise(ref))

    @deployment
    class Encoder:
        def __init__(self, denoiser: serve.handle.DeploymentHandle) -> None:
            self._denoiser = denoiser

        async def __call__(self, request: Request) -> Response:
            return Response(await self._denoiser.remote(work.encode(await request.json())))

    serve.start(http_options={"host": "127.0.0.1", "port": port}, logging_config=logging)
    serve.run(Encoder.bind(Denoiser.bind(Decoder.bind())), logging_config=logging)
    signal.pause()


if __name__ == "__main__":
    main(int(sys.argv[1]))
