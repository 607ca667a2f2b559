extends: standard
description: SuDA on three seeds that were not used in tuning.
columns: [MA, ASR, attackers rejected, honest rejected]
seeds: [8, 9, 10]
settings: {defense: suda, attackers: 12}
grid:
  case:
    poison: {attack: poison}
    replacement: {attack: replacement}
    replacement-unfiltered: {attack: replacement, defense-options: {accuracy-filter: false}}
