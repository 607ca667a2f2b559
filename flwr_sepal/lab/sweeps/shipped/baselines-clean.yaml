extends: standard
description: Each baseline for 12 rounds without attackers, to show that it is configured fairly.
columns: [MA, honest rejected]
settings: {attack: none, rounds: 12}
grid:
  defense: [fedavg, krum, multi-krum, median, normclip, rfa, flame, fltrust, foolsgold, baffle,
            contra, rlr, mars, alignins]
