# Overlay: give the server a GPU. The host needs the NVIDIA Container Toolkit.
services:
  server:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
