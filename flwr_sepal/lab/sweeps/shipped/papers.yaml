extends: standard
description: SuDA and FLSAD on three seeds that were not used in tuning.
seeds: [2, 3, 4]
settings: {attackers: 12}
grid:
  case:
    oracle: {defense: oracle, attack: poison}
    suda-poison: {defense: suda, attack: poison}
    suda-replacement: {defense: suda, attack: replacement}
    suda-replacement-unfiltered: {defense: suda, defense-options: {accuracy-filter: false}, attack: replacement}
    flsad-poison: {defense: flsad, attack: poison}
    flsad-norm-matched: {defense: flsad, attack: norm-matched, trigger: stripe, trigger-size: 2, trigger-row: 13, target: 3, poison-ratio: 0.2}
    flsad-large-square: {defense: flsad, attack: align-clean, trigger-size: 14, target: 4}
