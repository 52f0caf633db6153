# These need no base model that the files above have not trained.
dataset: cifar100
recipe: rad
protocols: [{base: 50, steps: 5}, {base: 50, steps: 10}]
methods: [feat-star, fetril, fecam, deesil, strata, finetune]
reference: false
keep_checkpoints: last
