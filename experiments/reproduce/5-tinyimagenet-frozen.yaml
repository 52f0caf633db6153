# These need no base model that the files above have not trained.
dataset: tinyimagenet
recipe: rad
protocols: [{base: 50, steps: 5}, {base: 50, steps: 10}, {base: 50, steps: 25}]
set: {backbone.stem: pooled}
methods: [feat-star, fetril]
reference: false
keep_checkpoints: last
