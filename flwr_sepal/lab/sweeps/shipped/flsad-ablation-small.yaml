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
    once:
      defense: flsad
      attack-end: 25
      defense-options: &once
        {every: 26, cycles: 1, survey-steps: 100, recovery-steps: 620, distillation-steps: 500,
         extrapolation: 1, rectangle-share: 0, amplification: 1, pull-weight: 0}
    once-no-sa: {defense: flsad, attack-end: 25, defense-options: {<<: *once, attention-weight: 0}}
    once-no-rt: {defense: flsad, attack-end: 25, defense-options: {<<: *once, recovery: false}}
