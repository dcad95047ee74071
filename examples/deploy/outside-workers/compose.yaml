# The demo model, with each stage in a container of its own. In this folder:
#   export STAGEPIPE_CLUSTER_KEY=$(openssl rand -hex 32) STAGEPIPE_API_KEY=$(openssl rand -hex 16)
#   docker compose up --build --scale denoiser=2
name: stagepipe

x-image: &image
  image: stagepipe
  pull_policy: never
  restart: unless-stopped

x-worker: &worker
  <<: *image
  depends_on: [front]
  environment:
    STAGEPIPE_CLUSTER_KEY: ${STAGEPIPE_CLUSTER_KEY:?}
    HF_TOKEN: # Passed on if it is set. A gated or private model needs it.
  volumes: [models:/models]
  stop_grace_period: 10m # Draining waits for the step in hand.
  healthcheck:
    test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8001/ready')"]
    start_period: 15m

services:
  front:
    <<: *image
    build: {context: ../../.., dockerfile: examples/deploy/Dockerfile}
    command:
      - launch
      - demo
      - --host=0.0.0.0
      - --listen=0.0.0.0:7000
      - --state-dir=/state
      - --set=stages.encoder.replicas=0
      - --set=stages.denoiser.replicas=0
      - --set=stages.decoder.replicas=0
    environment:
      STAGEPIPE_CLUSTER_KEY: ${STAGEPIPE_CLUSTER_KEY:?}
      STAGEPIPE_API_KEY: ${STAGEPIPE_API_KEY:?}
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    volumes: [state:/state]
    stop_grace_period: 40s
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/ready')"]
      start_period: 15m

  encoder:
    <<: *worker
    command: [worker, "--connect=front:7000", --stage=encoder, "--probe=127.0.0.1:8001"]

  denoiser:
    <<: *worker
    command: [worker, "--connect=front:7000", --stage=denoiser, "--probe=127.0.0.1:8001"]

  decoder:
    <<: *worker
    command: [worker, "--connect=front:7000", --stage=decoder, "--probe=127.0.0.1:8001"]

volumes:
  state:
  models:
