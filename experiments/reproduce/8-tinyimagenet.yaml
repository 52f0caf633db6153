# RAD's Table 4 with the default stem.
dataset: tinyimagenet
recipe: rad
protocols: {base: 50, steps: 25}
methods: [rad, feat-star, fetril, strata]
reference: false
keep_checkpoints: last
