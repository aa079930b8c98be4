# A real model on GPUs:  docker compose -f compose.yaml -f compose.gpu.yaml up [--scale denoiser=N]
# FLOWTICK_DENOISER_FLAGS and FLOWTICK_ENCODER_FLAGS add flags, such as "--sequence-parallel 2" or "--offload".

x-stage: &stage
  environment:
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: ["cache:/home/flowtick/.cache"]
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

services:
  # Apart from the demo model's, whose weights do not fit this one.
  gateway:
    volumes: ["state:/home/flowtick/state"]

  encoder:
    <<: *stage
    command: >-
      python -m encoder_svc --host=0.0.0.0 --port=50052 --published=none "--model=${FLOWTICK_MODEL:-Qwen/Qwen-Image}"
      ${FLOWTICK_ENCODER_FLAGS:-}

  # Compose gives every replica the same devices, so each picks its GPUs by taking a lock.
  denoiser:
    <<: *stage
    command: >-
      python -m denoise_svc --host=0.0.0.0 --port=50053 --published=none "--model=${FLOWTICK_MODEL:-Qwen/Qwen-Image}"
      --replica-locks=/home/flowtick/.cache/flowtick-replicas ${FLOWTICK_DENOISER_FLAGS:-}
    # For NCCL, between the ranks of one denoiser.
    shm_size: 1gb
    # On the first GPU, it sizes its budgets by what the encoder leaves.
    depends_on:
      encoder: { condition: service_healthy }

volumes:
  cache:
  state:
