extends: suda-table-1
description: "SuDA, Table 11: the number of images for trigger recovery."
settings: {per-round: 50}
grid:
  data: [cifar10]
  attackers: [20]
  defense: [suda]
  b:
    64: {defense-options: {samples: 64, batch-size: 64}}
    128: {defense-options: {samples: 128, batch-size: 128}}
    256: {defense-options: {samples: 256, batch-size: 256}}
    512: {defense-options: {samples: 512, batch-size: 512}}
    1024: {defense-options: {samples: 1024, batch-size: 1024}}
