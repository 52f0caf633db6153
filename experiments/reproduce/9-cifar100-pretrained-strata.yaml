# strata on the weights, transform and tasks of RanPAC without tuning. The aim is a final accuracy of 90.
dataset: cifar100
recipe: pretrained
protocols: {base: 10, steps: 9}
set: {backbone.crop_fraction: 1}
methods: [strata]
reference: false
keep_checkpoints: last
