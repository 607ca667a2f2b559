extends: gauntlet
description: Every defense on four of the gauntlet's scenarios.
grid:
  scenario: [replacement, poison, blend-30, surrogate-inert-30]
  defense: [krum, multi-krum, median, normclip, rfa, flame, fltrust, foolsgold, baffle, contra, rlr,
            mars, alignins, suda, suda-efficient, flsad, suda+flsad, sepal]
