description: "SuDA, Table 1: each defense against 0 to 12 model-replacement attackers."
needs-gpu: true
seeds: [1, 2, 3]
columns: [ACC, ASR, MA]
settings:
  model: resnet18
  clients: 50
  per-round: 20
  rounds: 200
  alpha: 1
  batch-size: 128
  learning-rate: 0.01
  learning-rate-decay: 0.992
  momentum: 0.9
  weight-decay: 0.0001
  clean-size: 100  # FLTrust's root data, from the training split
  attack: replacement
  trigger: square
  trigger-size: 4
  poison-ratio: 0.05
grid:
  data:
    cifar10: {dataset: cifar10, target: 2}
    fashion-mnist: {dataset: fashion-mnist, target: 2}
    svhn: {dataset: svhn, target: 5}
  attackers: [0, 4, 8, 12]
  defense:
    fedavg: {defense: fedavg}
    rfa: {defense: rfa}
    krum: {defense: krum}
    multi-krum: {defense: multi-krum}
    median: {defense: median}
    normclip: {defense: normclip, defense-options: {clip-norm: 200}}
    flame: {defense: flame}
    fltrust: {defense: fltrust, defense-options: {learning-rate: 0.01}}
    suda: {defense: suda, defense-options: &search {batch-size: 128, steps: 200, patience: 20, goal: 0.98, test: size}}
    suda-efficient: {defense: suda-efficient, defense-options: *search}
