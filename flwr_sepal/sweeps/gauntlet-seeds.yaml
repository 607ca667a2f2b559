extends: gauntlet
description: The default defense and its reference runs on two more seeds of the gauntlet.
scored: false
seeds: [2, 3]
grid:
  defense: [oracle, sepal]
