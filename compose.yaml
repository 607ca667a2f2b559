# A whole federation on one host. docs/deployment.md lists the settings and the overlays.
name: sepal

x-node: &node
  extends: {file: docker/common.yaml, service: node}
  depends_on: [server]
  networks: [nodes]
  volumes:
    - /sepal/keys # anonymous, so that each replica has its own
    - certificate:/sepal/public:ro

x-runs: &runs
  {type: bind, source: "${SEPAL_RUNS:-./runs}", target: /sepal/runs, bind: {create_host_path: true}}

services:
  # Docker makes a missing results folder for root. This hands it to the server's user, and exits.
  folder:
    extends: {file: docker/common.yaml, service: confined}
    command: [find, runs, -maxdepth, "0", -uid, "0", -empty, -exec, chown, "${SEPAL_USER:-1000:1000}", "{}", +]
    user: "0"
    cap_add: [CHOWN]
    network_mode: none
    volumes: [*runs]

  # The SuperLink, on loopback, and the ServerApp. Its exit status is the run's.
  server:
    extends: {file: docker/common.yaml, service: confined}
    command: [python, -m, services.server]
    user: ${SEPAL_USER:-1000:1000}
    environment:
      SEPAL_HONEST: ${SEPAL_HONEST:-3}
      SEPAL_MALICIOUS: ${SEPAL_MALICIOUS:-1}
      SEPAL_SETTINGS: ${SEPAL_SETTINGS:-}
    networks: [nodes, default]
    ports: ["127.0.0.1:${SEPAL_PORT:-8443}:8443"] # the proxy's
    volumes: [*runs]
    depends_on:
      folder: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, python, -Sc, "import socket; open('/tmp/admitted'); socket.create_connection(('127.0.0.1', 8000))"]

  # The only way to the SuperLink. It shares the server's network, and none of its files.
  proxy:
    extends: {file: docker/common.yaml, service: confined}
    command: [python, -m, services.proxy]
    network_mode: service:server
    depends_on:
      server: {condition: service_healthy}
    volumes:
      - proxy-key:/sepal/keys
      - certificate:/sepal/public
    healthcheck:
      test: [CMD, python, -Sc, "import socket; socket.create_connection(('127.0.0.1', 8443))"]

  honest:
    <<: *node
    command: [python, -m, services.node, honest]
    scale: ${SEPAL_HONEST:-3}

  malicious:
    <<: *node
    command: [python, -m, services.node, malicious]
    scale: ${SEPAL_MALICIOUS:-1}

networks:
  nodes:
    internal: true

volumes:
  certificate:
  proxy-key:
