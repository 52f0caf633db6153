# strata in 10 equal tasks on the slim recipe, with eight passes and with one, and with the base task's covariance.
dataset: tinyimagenet
recipe: slim
protocols: {base: 20, steps: 9}
methods:
  - strata
  - {name: strata, set: {method.shared_covariance: base}}
  - {name: strata, set: {method.views: 1, method.mirror: false, method.grid: 2}}
reference: false
keep_checkpoints: last
