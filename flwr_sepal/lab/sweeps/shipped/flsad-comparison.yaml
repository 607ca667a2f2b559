description: "FLSAD, section 5.2: against four baselines, with three kinds of trigger."
needs-gpu: true
seeds: [1, 2, 3]
columns: [ASR, MA]
settings:
  clients: 100
  attackers: 30
  attack: long-training  # 20 epochs at 0.05
  batch-size: 64
  local-epochs: 10
  learning-rate: 0.1
  # The paper's text gives none of the following.
  model: resnet18
  per-round: 10
  rounds: 100
  momentum: 0
  poison-ratio: 0.2
grid:
  dataset: [mnist, fashion-mnist, cifar10, cifar100]
  pattern:
    watermark: {trigger: watermark}
    pixel-block-3: {trigger: pixel-block, trigger-size: 3}
    pixel-block-5: {trigger: pixel-block, trigger-size: 5}
    noise-3: {trigger: noise, trigger-size: 3}
    noise-5: {trigger: noise, trigger-size: 5}
  defense: [fedavg, foolsgold, baffle, contra, rlr, flsad]
