extends: suda-table-1
description: "SuDA, Table 14: the time that a round takes. Run it with one job on an idle machine."
columns: [seconds a round, server seconds, client seconds, ACC, ASR, MA]
grid:
  data: [cifar10]
  attackers: [4]
  defense: [fedavg, rfa, krum, median, normclip, flame, fltrust, suda, suda-efficient]
