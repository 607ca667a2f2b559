extends: suda-table-1
description: "SuDA, Table 6: poison ratios on each data set."
grid:
  attackers: [4]
  defense: [fedavg, rfa, krum, multi-krum, median, normclip, suda]
  poison-ratio: [0.01, 0.05, 0.1, 0.2]
