extends: standard
description: What the default defense costs when nobody attacks.
columns: [MA, honest rejected]
settings: {attack: none}
grid:
  alpha: [1, 0.1]
  defense: [fedavg, sepal]
