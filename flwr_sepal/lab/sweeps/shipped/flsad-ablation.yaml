extends: flsad-comparison
description: "FLSAD, section 5.4: without trigger recovery, without self-attention, and without both."
grid:
  dataset: [mnist, cifar10]
  pattern: [watermark, pixel-block-3, noise-3]
  defense:
    no-rt: {defense: flsad, defense-options: {recovery: false}}
    no-sa: {defense: flsad, defense-options: {attention-weight: 0}}
    fine-tuning: {defense: flsad, defense-options: {recovery: false, attention-weight: 0}}
    flsad: {defense: flsad}
