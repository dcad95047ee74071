# The demo model on two servers, which share a database and a folder, behind a proxy. In this folder:
#   export STAGEPIPE_API_KEY=$(openssl rand -hex 16) STAGEPIPE_ADMIN_KEY=$(openssl rand -hex 16)
#   export PGPASSWORD=$(openssl rand -hex 16)
#   docker compose up --build --detach --wait
# To replace the servers with no failed request, do this for `one`, and then for `two`:
#   docker compose exec one stagepipe drain --server --wait && docker compose up --detach --wait --force-recreate one
name: stagepipe

x-server: &server
  image: stagepipe
  pull_policy: never
  restart: unless-stopped
  depends_on:
    database: {condition: service_healthy}
  command:
    - launch
    - demo
    - --host=0.0.0.0
    - --state-dir=/state # It is no volume, since nothing in it has to outlast the container.
    - --set=store.database=postgresql://stagepipe@database/stagepipe
    - --set=store.files=/shared # On several hosts, use s3://BUCKET/PREFIX and the AWS_* variables.
    - --set=public_url=http://127.0.0.1:8000
  environment:
    STAGEPIPE_API_KEY: ${STAGEPIPE_API_KEY:?}
    STAGEPIPE_ADMIN_KEY: ${STAGEPIPE_ADMIN_KEY:?}
    PGPASSWORD: ${PGPASSWORD:?}
    HF_TOKEN: # Passed on if it is set. A gated or private model needs it.
  volumes: [files:/shared, models:/models]
  stop_grace_period: 45s
  healthcheck:
    test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/ready')"]
    start_period: 15m

services:
  one:
    <<: *server
    build: {context: ../.., dockerfile: examples/deploy/Dockerfile}

  two: *server

  database:
    image: postgres:17
    restart: unless-stopped
    environment: {POSTGRES_USER: stagepipe, POSTGRES_PASSWORD: "${PGPASSWORD:?}"}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=stagepipe]
      interval: 5s

  proxy:
    image: haproxy:lts
    restart: unless-stopped
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]

volumes:
  database:
  files:
  models:
