# Overlay: also admit nodes on other hosts, which run compose.site.yaml.
services:
  server:
    ports: !override ["${SEPAL_BIND:?name the local address to listen on}:${SEPAL_PORT:-8443}:8443"]
    volumes:
      - {type: bind, source: "${SEPAL_SITES:?name the folder of public keys}", target: /sepal/sites, read_only: true}

  proxy:
    environment:
      SEPAL_HOSTS: ${SEPAL_HOSTS:?name the hosts or addresses that sites connect to}
