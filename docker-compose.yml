# Needs Docker Compose 2.24.4 or later. Start it with: docker compose up --detach
# The first start makes an admin token: docker compose exec api cat /data/tokens
# BODYRANGE_* settings go in bodyrange.env, and the files that they name in config/, both beside this file.
name: bodyrange

x-bodyrange: &bodyrange
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file: # A later file wins. There is no `environment`, because it would override them all.
    - deploy/compose.env
    - path: bodyrange.env
      required: false
  volumes:
    - data:/data
    - ./config:/config:ro
    - postgres-socket:/run/postgresql
  depends_on:
    redis:
      condition: service_healthy
    postgres:
      condition: service_healthy

services:
  api:
    <<: *bodyrange
    command: [serve, --workers, "0", --first-token]
    ports:
      - 127.0.0.1:8000:8000

  worker:
    <<: *bodyrange
    command: [worker]
    deploy:
      replicas: 2
    healthcheck:
      test: [CMD, bodyrange, worker, --check]
      interval: 30s
      timeout: 10s
      start_period: 2m

  redis: # It holds only job ids, which are refilled from PostgreSQL, so it saves nothing.
    image: redis:7.2-alpine
    command: [redis-server, --save, "", --appendonly, "no"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30

  postgres: # It has no network, only a socket that it shares with bodyrange, and so needs no password.
    image: postgres:17-alpine
    restart: unless-stopped
    network_mode: none
    environment:
      POSTGRES_USER: bodyrange
      POSTGRES_HOST_AUTH_METHOD: trust
    volumes:
      - postgres:/var/lib/postgresql/data
      - postgres-socket:/var/run/postgresql
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, bodyrange]
      interval: 2s
      retries: 30

volumes:
  data:
  postgres:
  postgres-socket:
