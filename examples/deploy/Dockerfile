# One image for the front process and for every stage. Build it from the repository's root:
#   docker build -f examples/deploy/Dockerfile -t stagepipe .
FROM python:3.11-slim

# Triton builds its launchers with a C compiler, and `compile` on a CPU needs one for C++.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

# For a small image with no CUDA: --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG TORCH_INDEX=https://pypi.org/simple
WORKDIR /source
COPY constraints.txt .
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" --constraint constraints.txt torch
COPY pyproject.toml README.md LICENSE ./
COPY stage_configs stage_configs
COPY stagepipe stagepipe
RUN pip install --no-cache-dir --constraint constraints.txt ".[postgres,s3,otel]" \
    && useradd --uid 1000 --create-home stagepipe \
    && install --directory --owner stagepipe /state /shared /models

USER 1000
WORKDIR /home/stagepipe
ENV HF_HOME=/models
ENTRYPOINT ["stagepipe"]
