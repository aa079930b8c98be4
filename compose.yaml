# The demo model on a CPU:  docker compose up [--scale denoiser=2]
name: flowtick

x-service: &service
  build: .
  init: true
  restart: unless-stopped
  # Longer than --drain-timeout.
  stop_grace_period: 310s
  environment:
    FLOWTICK_TOKEN: ${FLOWTICK_TOKEN:-}

x-health: &health
  interval: 10s
  timeout: 10s
  # A large model is downloaded at its first start.
  start_period: 1h

services:
  gateway:
    <<: *service
    command: [python, -m, gateway, --host=0.0.0.0, --port=50051, "--encoder=encoder:50052", "--denoiser=denoiser:50053"]
    healthcheck:
      <<: *health
      test: [CMD, python, -m, flowtick.service.probe, "127.0.0.1:50051"]
    ports: ["${FLOWTICK_PUBLISH:-127.0.0.1:50051}:50051"]
    # So that it stops, and drains, before they do.
    depends_on: [encoder, denoiser]

  encoder:
    <<: *service
    command: [python, -m, encoder_svc, --host=0.0.0.0, --port=50052]
    healthcheck:
      <<: *health
      test: [CMD, python, -m, flowtick.service.probe, "127.0.0.1:50052"]

  denoiser:
    <<: *service
    command: [python, -m, denoise_svc, --host=0.0.0.0, --port=50053]
    healthcheck:
      <<: *health
      test: [CMD, python, -m, flowtick.service.probe, "127.0.0.1:50053"]
