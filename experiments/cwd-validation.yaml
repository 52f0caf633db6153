# Why does CwD lower the base task's accuracy? Half of the training images are held out and scored.
dataset: cifar100
recipe: slim
protocols: {base: 50, steps: 1}
base_epochs: 10
epochs: 0
exemplars: 1
set: {dataset.holdout: 0.5}
reference: false
keep_checkpoints: last
methods:
  - lucir
  - {name: lucir, with: cwd, set: {cwd.pair_gradient: true}}
  - {name: lucir, with: cwd, set: {cwd.pair_gradient: false}}
