extends: suda-table-1
description: "SuDA, Table 13: trigger patterns and sizes."
grid:
  data: [cifar10]
  attackers: [4]
  defense: [suda]
  pattern:
    stripe: {trigger: stripe, trigger-size: 1}
    cross: {trigger: cross, trigger-size: 5}
    square-4: {trigger-size: 4}
    square-6: {trigger-size: 6}
    square-8: {trigger-size: 8}
    square-10: {trigger-size: 10}
    square-12: {trigger-size: 12}
    square-14: {trigger-size: 14}
