# FOSTER and DER in 5 and 20 equal tasks.
dataset: cifar100
protocols: [{base: 0, steps: 5}, {base: 0, steps: 20}]
set: {memory.total: 2000}
methods: [{name: foster, set: {method.predictor: boosted}}, der]
reference: false
keep_checkpoints: last
