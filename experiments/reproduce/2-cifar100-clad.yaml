# CLAD's Table 1.
dataset: cifar100
recipe: clad
protocols: {base: 50, steps: 5}
methods: [lucir, lucir+clad]
reference: false
keep_checkpoints: last
