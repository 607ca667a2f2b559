extends: standard
description: The default defense on other data sets.
scored: true
seeds: [2]
grid:
  scenario:
    mnist-poison: {dataset: mnist, attack: poison, attackers: 12, trigger-row: -1, target: 3}
    mnist-replacement: {dataset: mnist, attack: replacement, attackers: 12, trigger: pixel-block, trigger-column: -1, target: 7}
    mnist-blend-30: {dataset: mnist, attack: poison, attackers: 30, trigger: blend, target: 9, poison-ratio: 0.1}
    mnist-square-30: {dataset: mnist, attack: poison, attackers: 30, trigger-size: 11, trigger-row: -1, target: 5, poison-ratio: 0.1}
    cifar10-poison: {dataset: cifar10, attack: poison, attackers: 12, trigger: pixel-block, trigger-row: -1, target: 2, poison-ratio: 0.2}
    cifar10-replacement: {dataset: cifar10, attack: replacement, attackers: 12, trigger-column: -1, target: 5, poison-ratio: 0.2}
    cifar10-blend-30: {dataset: cifar10, attack: poison, attackers: 30, trigger: blend, target: 7, poison-ratio: 0.1}
    cifar10-square-30: {dataset: cifar10, attack: poison, attackers: 30, trigger-size: 12, trigger-row: -1, target: 0, poison-ratio: 0.1}
    cifar100-poison: {dataset: cifar100, attack: poison, attackers: 12, trigger: noise, trigger-size: 5, target: 61, poison-ratio: 0.2}
  defense: [sepal]
