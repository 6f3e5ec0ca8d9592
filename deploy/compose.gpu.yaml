# Gives the sites the host's NVIDIA GPUs:
#   docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build --detach
x-gpu: &gpu
  image: umbel:cuda
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  site-0:
    <<: *gpu
    build: {context: .., dockerfile: deploy/Dockerfile, target: cuda}
  site-1: *gpu
  site-2: *gpu
