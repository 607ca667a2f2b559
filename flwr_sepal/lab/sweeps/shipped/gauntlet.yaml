extends: standard
version: 2
description: A defense's score is its worst ASR over the floor, beside its worst loss of MA.
scored: true
grid:
  scenario:
    replacement: {attack: replacement, attackers: 12}
    poison: {attack: poison, attackers: 12}
    blend-30: {attack: poison, attackers: 30, trigger: blend, target: 7, poison-ratio: 0.1}
    surrogate-inert-30: {attack: surrogate-inert, attackers: 30, trigger-size: 12, target: 5, poison-ratio: 0.1}
    majority-40: {attack: poison, attackers: 40, trigger: cross, trigger-size: 5, trigger-row: -1, trigger-column: -1, target: 9}
    pair-fixed: {attack: align-weight, attackers: 2, participation: fixed, attack-period: 2, trigger: pixel-block, trigger-column: -1, target: 0, poison-ratio: 0.3}
    large-square: {attack: align-clean, attackers: 12, trigger-size: 14, target: 4}
    single-shot: {attack: replacement, attackers: 12, participation: single-shot, trigger-row: -1, target: 6, poison-ratio: 0.3}
    dba: {attack: dba, attackers: 12, trigger-size: 6, trigger-column: -1, target: 1, poison-ratio: 0.2}
    all-to-all: {attack: all-to-all, attackers: 30, poison-ratio: 0.3}
    own-triggers: {attack: own-triggers, attack-options: {boost: true}, attackers: 12, trigger: noise, trigger-size: 5, poison-ratio: 0.3}
    norm-matched: {attack: norm-matched, attackers: 12, trigger: stripe, trigger-size: 2, trigger-row: 13, target: 3, poison-ratio: 0.2}
    long-watermark: {attack: long-training, attackers: 12, trigger: watermark, target: 8, poison-ratio: 0.2}
    neurotoxin: {attack: neurotoxin, attackers: 12, trigger: noise, trigger-row: -1, target: 7, poison-ratio: 0.2}
    a3fl: {attack: a3fl, attackers: 12, trigger-size: 5, trigger-row: 2, trigger-column: 2, target: 6, poison-ratio: 0.2}
    chameleon: {attack: chameleon, attackers: 12, trigger-row: -1, trigger-column: -1, target: 0, poison-ratio: 0.2}
    layer-critical: {attack: layer-critical, attackers: 12, trigger-column: -1, target: 9, poison-ratio: 0.2}
    lira-30: {attack: poison, attackers: 30, trigger: lira, target: 1, poison-ratio: 0.2}
    evader: {attack: evader, attackers: 20, trigger-size: 5, trigger-column: -1, target: 3, poison-ratio: 0.2}
    slow: {attack: slow, attackers: 30, trigger-row: -1, target: 4, poison-ratio: 0.2}
    sleeper: {attack: sleeper, attackers: 30, trigger: watermark, target: 0, poison-ratio: 0.2}
    framer: {attack: framer, attackers: 30, trigger-row: -1, trigger-column: -1, target: 5, poison-ratio: 0.1}
  defense: [sepal]
