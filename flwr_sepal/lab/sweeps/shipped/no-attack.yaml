extends: standard
description: What the default defense costs when nobody attacks.
columns: [MA, honest rejected]
seeds: [2]
settings: {attack: none}
grid:
  data:
    standard: {}
    alpha-0.1: {alpha: 0.1}
    border: {artifact-share: 0.34}
  defense: [fedavg, sepal]
