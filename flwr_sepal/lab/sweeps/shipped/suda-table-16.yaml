extends: suda-table-1
description: "SuDA, Table 16: attackers who align only their clean data."
grid:
  defense: [suda]
  attack: [replacement, align-clean]
