description: The standard setting, which the other CPU sweeps start from.
seeds: [1]
columns: [MA, ASR, attackers rejected, honest rejected, server seconds]
settings: {dataset: fashion-mnist, model: cnn, clients: 50, per-round: 10, alpha: 1, rounds: 30}
