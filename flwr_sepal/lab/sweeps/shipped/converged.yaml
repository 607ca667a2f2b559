extends: standard
description: A tenth of the nodes attack a trained model with long, heavy poisoning, as in BackFed.
columns: [MA, ASR, attackers rejected, honest rejected]
seeds: [2]
settings: {attack: poison, attack-options: {epochs-factor: 3}, attackers: 5, poison-ratio: 0.3125, attack-start: 21}
grid:
  defense: [oracle, fedavg, krum, multi-krum, median, normclip, rfa, flame, fltrust, foolsgold, baffle,
            contra, rlr, mars, alignins, suda, flsad, sepal]
