# Overlay for compose.site.yaml: show the node a folder with the model's code, as data/.
services:
  node:
    volumes:
      - {type: bind, source: "${SEPAL_DATA:?name the folder with the model's file}", target: /sepal/data, read_only: true}
