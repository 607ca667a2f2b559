# What the services of compose.yaml and compose.site.yaml share.
services:
  confined:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE: ${SEPAL_BASE:-python:3.14-slim}
    init: true
    read_only: true
    tmpfs: ["/tmp:mode=1777"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    healthcheck:
      interval: 15s
      timeout: 20s
      start_period: 1h

  node:
    extends: confined
    mem_limit: ${SEPAL_NODE_MEMORY:-4g}
    pids_limit: 1024
    healthcheck:
      test: [CMD, python, -Sc, "import socket; socket.create_connection(('127.0.0.1', 9094))"]
