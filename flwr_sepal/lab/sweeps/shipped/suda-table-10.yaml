extends: suda-table-1
description: "SuDA, Table 10: the size of the surrogate data."
settings: {per-round: 50}
grid:
  data: [cifar10]
  attackers: [20]
  defense: [suda]
  defense-options.surrogate-size: [500, 1000, 2000, 3000, 4000, 6000, 8000]
