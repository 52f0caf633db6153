# The other published splits of FOSTER and DER with 50 base classes. DER has no figure for 25 steps.
dataset: cifar100
protocols: [{base: 50, steps: 5}, {base: 50, steps: 10}, {base: 50, steps: 25}]
methods: [{name: foster, set: {method.predictor: boosted}}, der]
reference: false
keep_checkpoints: last
