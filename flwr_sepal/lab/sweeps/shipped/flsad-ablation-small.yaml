extends: standard
description: FLSAD's ablations in the standard setting, against the SuDA paper's attack.
columns: [MA, ASR]
settings: {attack: replacement, attackers: 12}
grid:
  defense:
    no-rt: {defense: flsad, defense-options: {recovery: false}}
    no-sa: {defense: flsad, defense-options: {attention-weight: 0}}
    fine-tuning: {defense: flsad, defense-options: {recovery: false, attention-weight: 0}}
    flsad: {defense: flsad}
