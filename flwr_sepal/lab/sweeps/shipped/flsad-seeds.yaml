extends: gauntlet-seeds
description: FLSAD and the oracle on three seeds that were not used in tuning.
seeds: [8, 9, 10]
columns: [MA, ASR]
grid:
  scenario: [poison, norm-matched, large-square]
  defense: [flsad, oracle]
