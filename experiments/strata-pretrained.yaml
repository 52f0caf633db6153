# strata on ViT-B/16 with no gradient step: chosen on held-out training images, then tested beside RanPAC without tuning.
# All candidates and the test run share one feature pass.
dataset: cifar100
recipe: pretrained
protocols: {base: 10, steps: 9}
set: {backbone.crop_fraction: 1}
methods:
  - {name: strata, select: {method.ridge: [0.03, 0.3], method.mixing: [0.1, 0.3]}}
  - {name: ranpac, set: {method.tuning: none}}
reference: false
keep_checkpoints: last
