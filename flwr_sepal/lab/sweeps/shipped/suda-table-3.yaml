extends: suda-table-1
description: "SuDA, Table 3: trigger recovery on noise that nobody trained on."
grid:
  attackers: [4, 8]
  defense: [suda]
  defense-options.share: [false, true]
