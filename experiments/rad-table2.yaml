# RAD, Table 2: intransigence and forgetting. Runs of Table 1 are reused, and get their reference.
name: rad-paper
recipe: rad
protocols:
  - {dataset: tinyimagenet, base: 100, steps: 5}
  - {dataset: tinyimagenet, base: 100, steps: 10}
  - {dataset: tinyimagenet, base: 100, steps: 20}
  - {dataset: imagenet100, base: 50, steps: 5}
  - {dataset: imagenet100, base: 50, steps: 10}
  - {dataset: imagenet100, base: 40, steps: 20}
methods:
  - {name: pass, label: PASS}
  - {name: ssre, label: SSRE}
  - {name: fetril, label: FeTrIL}
  - {name: feat-star, label: Feat*}
  - {name: rad, label: RAD}
keep_checkpoints: last
