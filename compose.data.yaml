# Overlay: show a host folder of data sets to the server and its nodes, as data/.
x-data: &data
  volumes:
    - {type: bind, source: "${SEPAL_DATA:?name the folder of data sets}", target: /sepal/data, read_only: true}

services:
  server: *data
  honest: *data
  malicious: *data
