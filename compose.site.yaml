# One node with its own data, for a server on another host. Use it without compose.yaml.
name: sepal-site

services:
  node:
    extends: {file: docker/common.yaml, service: node}
    command:
      - python
      - -m
      - services.site
      - --superlink=${SEPAL_SERVER:?name the server as HOST:PORT}
      - --node-config=data="/sepal/site.npz"  # an image folder is mounted there too
    restart: unless-stopped
    volumes:
      - key:/sepal/keys
      - {type: bind, source: "${SEPAL_CERTIFICATE:?name the server's certificate}", target: /sepal/public/server.crt, read_only: true}
      - {type: bind, source: "${SEPAL_SITE_DATA:?name this site's .npz or image folder}", target: /sepal/site.npz, read_only: true}

  # Prints the node's public key: docker compose -f compose.site.yaml run --rm -T key
  key:
    extends: {file: docker/common.yaml, service: confined}
    command: [python, -m, services.site]
    profiles: [key]
    network_mode: none
    volumes:
      - key:/sepal/keys

volumes:
  key:
