# All of Tessera on one machine: training on a schedule, the registry, and its champion served.
#
# Put the four variables that have no default in a file called .env beside this one, and then run
#
#   docker compose up --build --wait
#   docker compose logs prefect mlflow    # has the links that log you in
name: tessera

x-environment: &environment
  TESSERA_PASSWORD: ${TESSERA_PASSWORD:?Make one with openssl rand -hex 24}
  # Both database clients read this, so the password may have any characters.
  PGPASSWORD: ${POSTGRES_PASSWORD:?Make one with openssl rand -hex 24}
  MLFLOW_TRACKING_URI: postgresql+psycopg://tessera@postgres:5432/mlflow
  TESSERA_ALLOWED_HOSTS: ${TESSERA_ALLOWED_HOSTS:-}
  HF_TOKEN: ${HF_TOKEN:-}

x-prefect-client: &prefect-client
  <<: *environment
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_API_AUTH_STRING: tessera:${TESSERA_PASSWORD}
  PREFECT_UI_URL: http://127.0.0.1:4200/v2/

x-tessera: &tessera
  build:
    context: ../..
    dockerfile: infra/containers/Dockerfile
    args:
      TORCH: ${TORCH:-}
  init: true
  restart: unless-stopped
  working_dir: /data
  # MLflow's records name their files by path, so every service has these in the same places.
  volumes:
    - home:/tessera
    - ${TESSERA_DATA:?Name the folder that has your images and configs}:/data:ro

x-healthcheck: &healthcheck
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 5m

services:
  postgres:
    image: postgres:17.9-bookworm
    user: postgres
    restart: unless-stopped
    environment:
      POSTGRES_USER: tessera
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
      POSTGRES_DB: prefect
    configs:
      - source: databases
        target: /docker-entrypoint-initdb.d/databases.sql
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *healthcheck
      # Over TCP, since it answers on its socket while it is still making the databases.
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, tessera]

  prefect:
    <<: *tessera
    command: python -P -m flows.deploy.containers prefect 0.0.0.0 4200
    environment:
      <<: *environment
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://tessera@postgres:5432/prefect
      TESSERA_ALLOWED_HOSTS: prefect,${TESSERA_ALLOWED_HOSTS:-}
    ports:
      - 127.0.0.1:4200:4200
    depends_on:
      postgres: {condition: service_healthy}
    stop_grace_period: 20s
    healthcheck:
      <<: *healthcheck
      test:
        - CMD
        - python
        - -Ic
        - from urllib.request import urlopen; urlopen('http://127.0.0.1:4200/api/health')

  mlflow:
    <<: *tessera
    command: python -P -m flows.deploy.containers mlflow 0.0.0.0 5000
    environment: *environment
    ports:
      - 127.0.0.1:5000:5000
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *healthcheck
      test:
        - CMD
        - python
        - -Ic
        - from urllib.request import urlopen; urlopen('http://127.0.0.1:5000/health')

  # This registers the deployments, and ends. To retrain every night, add --nightly CONFIG.
  deploy:
    <<: *tessera
    command: tessera deploy
    restart: "no"
    environment: *prefect-client
    depends_on:
      prefect: {condition: service_healthy}

  # For NVIDIA GPUs, add `gpus: all` here and to the server.
  worker:
    <<: *tessera
    command: python -P -m flows.deploy.containers worker 127.0.0.1 8080
    environment: *prefect-client
    shm_size: 2gb
    depends_on:
      deploy: {condition: service_completed_successfully}
      mlflow: {condition: service_healthy}
      prefect: {condition: service_healthy}
    stop_grace_period: 4m # A run saves a checkpoint first.
    healthcheck:
      <<: *healthcheck
      test:
        - CMD
        - python
        - -Ic
        - from urllib.request import urlopen; urlopen('http://127.0.0.1:8080/health')

  server:
    <<: *tessera
    command: >-
      tessera serve models:/${TESSERA_MODEL:?Name the model to serve, such as birds}@champion
      --wait --host 0.0.0.0 --port 8000
    environment: *environment
    ports:
      - ${TESSERA_SERVE_ON:-127.0.0.1}:8000:8000
    depends_on:
      mlflow: {condition: service_healthy}
    stop_grace_period: 5m # It finishes the requests that it has.
    healthcheck:
      <<: *healthcheck
      # Not /health, which answers 503 until there is a champion.
      test:
        - CMD
        - python
        - -Ic
        - from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/live')

configs:
  databases:
    content: CREATE DATABASE mlflow;

volumes:
  home:
  postgres:
