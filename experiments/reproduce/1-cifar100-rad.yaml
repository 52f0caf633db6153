# RAD's Table 1, and FeCAM's figure for the same split.
dataset: cifar100
recipe: rad
protocols: {base: 50, steps: 10}
methods: [rad, feat-star, fetril, fecam, deesil]
reference: false
keep_checkpoints: last
