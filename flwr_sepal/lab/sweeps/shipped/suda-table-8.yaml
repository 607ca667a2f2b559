extends: suda-table-1
description: "SuDA, Table 8: the three generators of surrogate data (its FedAvg rows are in Table 1)."
grid:
  defense: [suda]
  defense-options.source: [stylegan, noise, cnn]
