extends: gauntlet
description: The default defense and its reference runs on three seeds of the gauntlet that were not used in tuning.
scored: false
seeds: [2, 3, 4]
grid:
  defense: [oracle, sepal]
