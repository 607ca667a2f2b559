extends: suda-table-1
description: "SuDA, Table 2: attackers who change the alignment weight."
settings: {attack: align-weight}
grid:
  data: [cifar10]
  attackers: [4, 8]
  defense: [suda]
  attack-options.align-weight: [0, 0.1, 0.5, 1, 2, 5, 10, 100]
