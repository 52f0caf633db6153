# strata in 10 equal tasks on the slim recipe, with two passes and with one, and with eight and no random filters.
dataset: cifar100
recipe: slim
protocols: {base: 10, steps: 9}
methods:
  - strata
  - {name: strata, set: {method.mirror: false}}
  - {name: strata, set: {method.views: 4, method.expansion: 0, method.ridge: 0.01}}
reference: false
keep_checkpoints: last
