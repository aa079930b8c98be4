# The demo model on a CPU:  docker compose up [--scale denoiser=2]
# The playground is then at http://127.0.0.1:8000/
# To publish a port beyond loopback, set FLOWTICK_TOKEN too: its service does not start without one.
name: flowtick

x-service: &service
  build: .
  init: true
  restart: unless-stopped
  # Longer than --drain-timeout.
  stop_grace_period: 310s
  environment:
    FLOWTICK_TOKEN: ${FLOWTICK_TOKEN:-}
    FLOWTICK_GENERATE_TOKEN: ${FLOWTICK_GENERATE_TOKEN:-}

x-health: &health
  interval: 10s
  timeout: 10s
  # A large model is downloaded at its first start.
  start_period: 1h

services:
  http:
    <<: *service
    command:
      - python
      - -m
      - flowtick.http
      - --host=0.0.0.0
      - --port=8000
      - --published=${FLOWTICK_HTTP_PUBLISH:-127.0.0.1:8000}
      - --gateway=gateway:50051
      - --http-hosts=${FLOWTICK_HTTP_HOSTS:-http}
    healthcheck:
      <<: *health
      test: [CMD, python, -m, flowtick.service.probe, --http, "127.0.0.1:8000"]
    ports: ["${FLOWTICK_HTTP_PUBLISH:-127.0.0.1:8000}:8000"]
    depends_on: [gateway]

  gateway:
    <<: *service
    command:
      - python
      - -m
      - gateway
      - --host=0.0.0.0
      - --port=50051
      - --published=${FLOWTICK_PUBLISH:-127.0.0.1:50051}
      - --encoder=encoder:50052
      - --denoiser=denoiser:50053
      - --state-dir=/home/flowtick/state
    # Adapters and weight updates outlive the containers. `docker compose down --volumes` deletes them.
    volumes: ["demo-state:/home/flowtick/state"]
    healthcheck:
      <<: *health
      test: [CMD, python, -m, flowtick.service.probe, "127.0.0.1:50051"]
    ports: ["${FLOWTICK_PUBLISH:-127.0.0.1:50051}:50051"]
    # So that it stops, and drains, before they do.
    depends_on: [encoder, denoiser]

  encoder:
    <<: *service
    command: [python, -m, encoder_svc, --host=0.0.0.0, --port=50052, --published=none]
    healthcheck:
      <<: *health
      test: [CMD, python, -m, flowtick.service.probe, "127.0.0.1:50052"]

  denoiser:
    <<: *service
    command: [python, -m, denoise_svc, --host=0.0.0.0, --port=50053, --published=none]
    healthcheck:
      <<: *health
      test: [CMD, python, -m, flowtick.service.probe, "127.0.0.1:50053"]

volumes:
  demo-state:
