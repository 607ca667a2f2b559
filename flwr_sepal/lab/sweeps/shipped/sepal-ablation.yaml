extends: gauntlet
description: The default defense with one part left out, or with help.
scored: false
seeds: [2]
columns: [MA, ASR, honest rejected]
grid:
  scenario: [blend-30, sleeper]
  defense:
    sepal: {defense: sepal}
    no-audit: {defense: sepal, defense-options: {audit: false}}
    no-steering: {defense: sepal, defense-options: {steering: false}}
    no-unlearning: {defense: sepal, defense-options: {unlearning: false}}
    no-retraction: {defense: sepal, defense-options: {retraction: false}}
    no-repair: {defense: sepal, defense-options: {retraction: false, unlearning: false}}
    clean-data: {defense: sepal, defense-options: {retraction: false, use-clean-data: true}}
    vaccine: {defense: sepal, defense-options: {retraction: false, vaccinate: true}}
