# docker compose up --build --scale worker=2
# The default passwords are for local development. Set your own in .env, using only letters, digits, "-" and "_".
name: scoreline

services:
  redis:
    image: redis:7
    # Redis has the only copy of a review in the stream or the Celery queue until a worker stores it in the database.
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:-scoreline}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:-scoreline}
    ports:
      - 127.0.0.1:${REDIS_PORT:-6379}:6379
    volumes:
      - redis:/data
    healthcheck:
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 2s
      retries: 30
    restart: unless-stopped

  postgres:
    image: postgres:17
    shm_size: 1gb  # parallel queries keep hash tables in shared memory, and Docker's default is 64 MB
    environment:
      POSTGRES_USER: scoreline
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-scoreline}
    ports:
      - 127.0.0.1:${POSTGRES_PORT:-5432}:5432
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Connect over TCP, because the temporary server that initializes the database listens only on a Unix socket.
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "scoreline"]
      interval: 2s
      retries: 30
    restart: unless-stopped

  worker: &worker
    build: .
    init: true
    environment: &connection-urls
      SCORELINE_DATABASE_URL: postgresql://scoreline:${POSTGRES_PASSWORD:-scoreline}@postgres/scoreline
      SCORELINE_BROKER_URL: redis://:${REDIS_PASSWORD:-scoreline}@redis
    depends_on:
      redis:
        condition: service_healthy
      postgres:
        condition: service_healthy
    stop_grace_period: 15s
    restart: unless-stopped

  # The dashboard and the HTTP API, on http://localhost:8000. Sign in with: docker compose exec web cat token
  web:
    <<: *worker
    # There is no default token, because any website could send a known token to localhost from the user's browser.
    entrypoint:
      - sh
      - -ec
      - |
        umask 077
        if [ -n "$$SCORELINE_API_TOKEN" ]; then printf '%s\n' "$$SCORELINE_API_TOKEN" > token; fi
        [ -s token ] || python -c 'import secrets; print(secrets.token_urlsafe())' > token
        SCORELINE_API_TOKEN=$$(cat token) exec scoreline serve --host 0.0.0.0
    environment:
      <<: *connection-urls
      SCORELINE_API_TOKEN: ${SCORELINE_API_TOKEN:-}
    ports:
      - 127.0.0.1:${WEB_PORT:-8000}:8000
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]

  # docker compose --profile gpu up --build --scale worker=0
  worker-gpu:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      args:
        DEVICE: cuda
    # The processes share one GPU, and each loads its own copy of the model into GPU memory.
    command: [worker, --processes, "${GPU_PROCESSES:-4}"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

volumes:
  redis:
  postgres:
