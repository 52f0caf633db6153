# The cold-start methods in 10 equal tasks, each under its own paper's settings.
dataset: cifar100
protocols: {base: 10, steps: 9}
methods:
  - ldc
  - adc
  - fecam
  - efc++
  - adagauss
  - {name: ldc, set: {method.rotation: true, recipe.base.batch_size: 32}}
reference: false
keep_checkpoints: last
