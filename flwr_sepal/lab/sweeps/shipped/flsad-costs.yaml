extends: flsad-comparison
description: "FLSAD, section 5.3: costs, at 6, 10 and 30 local epochs. Run it with one job on an idle machine."
columns: [seconds a round, server seconds, client seconds, ASR, MA]
grid:
  dataset: [cifar10]
  pattern: [pixel-block-3]
  local-epochs: [6, 10, 30]
