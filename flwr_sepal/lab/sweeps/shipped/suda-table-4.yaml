extends: suda-table-1
description: "SuDA, Table 4: poison ratios on CIFAR-10."
grid:
  data: [cifar10]
  attackers: [4, 8, 12]
  defense: [fedavg, rfa, krum, multi-krum, median, normclip, suda]
  poison-ratio: [0.01, 0.05, 0.1, 0.2]
