# Add `--file deploy/compose/compose.gpu.yaml` to serve from an NVIDIA GPU.
services:
  tierserve:
    build:
      target: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
