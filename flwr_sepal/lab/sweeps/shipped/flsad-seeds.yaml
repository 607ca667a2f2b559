extends: gauntlet-seeds
description: FLSAD on three seeds that were not used in tuning.
columns: [MA, ASR]
grid:
  scenario: [poison, norm-matched, large-square]
  defense: [flsad]
