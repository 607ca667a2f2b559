extends: gauntlet
description: The default defense with one part left out, or with clean data.
scored: false
seeds: [2]
columns: [MA, ASR, honest rejected]
grid:
  scenario: [blend-30, sleeper]
  defense:
    sepal: {defense: sepal}
    no-steering: {defense: sepal, defense-options: {steering: false}}
    no-retraction: {defense: sepal, defense-options: {retraction: false}}
    clean-data: {defense: sepal, defense-options: {use-clean-data: true}}
