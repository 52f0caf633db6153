# RAD, Table 4: a quarter of the classes in the base task.
name: rad-paper
dataset: tinyimagenet
recipe: rad
protocols: [{base: 50, steps: 5}, {base: 50, steps: 10}, {base: 50, steps: 25}]
methods:
  - {name: pass, label: PASS}
  - {name: ssre, label: SSRE}
  - {name: fetril, label: FeTrIL}
  - {name: feat-star, label: Feat*}
  - {name: rad, label: RAD}
keep_checkpoints: last
