# The cold-start methods that have a published TinyImageNet figure, in 10 equal tasks and under their own settings.
dataset: tinyimagenet
protocols: {base: 20, steps: 9}
methods:
  - ldc
  - adc
  - fecam
  - adagauss
  - {name: ldc, set: {method.rotation: true, recipe.base.batch_size: 32}}
reference: false
keep_checkpoints: last
