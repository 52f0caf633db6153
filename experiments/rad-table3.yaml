# RAD, Table 3: with and without rotation and distillation.
name: rad-paper
recipe: rad
protocols:
  - {dataset: tinyimagenet, base: 100, steps: 10}
  - {dataset: imagenet100, base: 50, steps: 10}
methods: {name: rad, label: RAD}
grid: {method.rotation: [false, true], method.distillation: [false, true]}
keep_checkpoints: last
