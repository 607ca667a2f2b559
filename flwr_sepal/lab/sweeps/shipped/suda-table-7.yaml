extends: suda-table-1
description: "SuDA, Table 7: nearly IID clients."
settings: {alpha: 100}
grid:
  defense: [fedavg, rfa, krum, multi-krum, median, normclip, suda]
