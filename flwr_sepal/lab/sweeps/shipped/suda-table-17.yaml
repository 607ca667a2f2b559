extends: suda-table-1
description: "SuDA, Table 17: the same attackers at several poison ratios."
grid:
  attackers: [4]
  defense: [suda]
  attack: [replacement, align-clean]
  poison-ratio: [0.01, 0.05, 0.1, 0.2]
