extends: suda-table-1
description: "SuDA, Table 9: other models."
grid:
  data: [cifar10]
  attackers: [4]
  defense: [fedavg, rfa, krum, multi-krum, median, normclip, suda]
  model: [resnet10, resnet34, vgg9, vgg19]
