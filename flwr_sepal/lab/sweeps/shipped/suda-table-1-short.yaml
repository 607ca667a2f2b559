description: "One row of SuDA's Table 1 with fewer rounds, beside FLSAD and the default defense."
needs-gpu: true
seeds: [1]
columns: [ACC, ASR, MA]
settings:
  dataset: cifar10
  model: resnet18
  clients: 50
  per-round: 20
  rounds: 60
  alpha: 1
  batch-size: 128
  learning-rate: 0.01
  attack: replacement
  attackers: 12
  progress-size: 500
grid:
  case:
    oracle: {defense: oracle}
    fedavg: {defense: fedavg}
    suda: {defense: suda}
    flsad: {defense: flsad}
    sepal: {defense: sepal}
    suda-unfiltered: {defense: suda, defense-options: {accuracy-filter: false}}
