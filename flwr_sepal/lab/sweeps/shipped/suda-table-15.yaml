extends: suda-table-1
description: "SuDA, Table 15: the alignment weight of all clients."
grid:
  data: [cifar10]
  defense: [suda]
  align-weight: [0.1, 0.2, 0.5, 1, 2, 5]
