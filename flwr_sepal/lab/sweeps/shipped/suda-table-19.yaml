extends: suda-table-1
description: "SuDA, Table 19: high poison ratios, with every client in every round."
settings: {per-round: 50}
grid:
  data: [cifar10]
  attackers: [20]
  defense: [fedavg, rfa, multi-krum, median, normclip, suda]
  poison-ratio: [0.2, 0.4, 0.6, 0.8]
