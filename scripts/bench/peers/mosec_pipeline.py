"""Three stages in mosec, a process each, on the port given as the argument."""

import os
import sys
from typing import Any

import mosec

from scripts.bench.peers import work


class Encoder(mosec.Worker):
    def forward(self, data: dict[str, Any]) -> work.Parcel:
        return work.encode(data)


class Denoiser(mosec.Worker):
    def forward(self, data: work.Parcel) -> work.Parcel:
        return work.denoise(data)


class Decoder(mosec.Worker):
    resp_mime_type = "application/octet-stream"

    def forward(self, data: work.Parcel) -> bytes:
        return work.decode(data)

    def serialize(self, data: bytes) -> bytes:
        return data


if __name__ == "__main__":
    os.environ.update(MOSEC_ADDRESS="127.0.0.1", MOSEC_PORT=sys.argv[1], MOSEC_LOG_LEVEL="error")
    server = mosec.Server()
    for stage in (Encoder, Denoiser, Decoder):
        server.append_worker(stage, route=work.PATH)
    server.run()
