# The last columns of the RAD paper's Table 4, with FeCAM and strata. It needs a GPU.
dataset: tinyimagenet
recipe: rad
protocols: {base: 50, steps: 25}
keep_checkpoints: last
methods: [rad, strata, {name: fecam, set: {method.base: rotation}}, feat-star, fetril]
