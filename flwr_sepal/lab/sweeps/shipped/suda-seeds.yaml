extends: standard
description: SuDA on three seeds that were not used in tuning.
columns: [MA, ASR, attackers rejected, honest rejected]
seeds: [5, 6, 7]
settings: {defense: suda, attackers: 12}
grid:
  case:
    poison: {attack: poison, defense-options: {test: carry-over}}
    replacement: {attack: replacement, defense-options: {test: carry-over}}
    replacement-by-size: {attack: replacement}
    replacement-unfiltered: {attack: replacement, defense-options: {test: carry-over, accuracy-filter: false}}
