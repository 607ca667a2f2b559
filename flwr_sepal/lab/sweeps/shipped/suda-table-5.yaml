extends: suda-table-1
description: "SuDA, Table 5: FedProx inside each defense."
settings: {aggregator: fedprox}
grid:
  data: [cifar10]
  defense: [fedavg, rfa, krum, multi-krum, median, normclip, suda]
