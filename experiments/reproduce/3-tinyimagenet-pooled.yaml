# RAD's Table 4. The paper names no stem; the pooled one costs a quarter of the default.
dataset: tinyimagenet
recipe: rad
protocols: {base: 50, steps: 25}
set: {backbone.stem: pooled}
methods: [rad, feat-star, strata]
reference: false
keep_checkpoints: last
