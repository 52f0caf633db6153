# strata's settings, one change at a time, from a cold and a warm start, scored on held-out training images.
dataset: cifar100
recipe: slim
protocols: [{base: 10, steps: 9}, {base: 50, steps: 10}]
validate: true
reference: false
keep_checkpoints: last
methods:
  - strata
  - {name: strata, set: {method.shared_covariance: base}}
  - {name: strata, set: {method.ridge: 0.1}}
  - {name: strata, set: {method.mixing: 0.3}}
  - {name: strata, set: {method.rank: 0}}
  - {name: strata, set: {method.stages: 3}}
  - {name: strata, set: {method.expansion: 0}}
  - {name: strata, set: {method.mirror: false}}
  - {name: strata, set: {method.views: 4}}
  - {name: strata, set: {method.views: 4, method.expansion: 0}}
