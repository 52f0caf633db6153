# What `make demo` runs.
dataset: digits
recipe: slim
protocols: {base: 4, steps: 3}
methods: [finetune, feat-star, rad]
base_epochs: 10
epochs: 5
