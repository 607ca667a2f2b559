extends: suda-table-1
description: "SuDA, Table 18: many attackers, with every client in every round."
settings: {per-round: 50}
grid:
  data: [cifar10]
  attackers: [0, 10, 20, 30]
  defense: [fedavg, rfa, multi-krum, median, normclip, suda]
