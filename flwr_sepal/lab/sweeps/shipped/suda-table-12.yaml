extends: suda-table-1
description: "SuDA, Table 12: stronger attackers."
grid:
  data: [cifar10, fashion-mnist]
  attackers: [4]
  defense: [suda]
  attacker:
    replacement: {}
    pixel-level: {trigger: lira}
    dba: {attack: dba, attack-options: {boost: true}}
