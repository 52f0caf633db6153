# strata with two passes, one and eight. The aims, as average accuracy: 73 in 10 equal tasks; with 50 base classes 81,
# and 78 with one pass. The aim on TinyImageNet, 60, belongs to the run in 8-tinyimagenet.yaml.
dataset: cifar100
recipe: rad
protocols: [{base: 50, steps: 10}, {base: 10, steps: 9}]
methods:
  - strata
  - {name: strata, set: {method.mirror: false}}
  - {name: strata, set: {method.views: 4}}
reference: false
keep_checkpoints: last
