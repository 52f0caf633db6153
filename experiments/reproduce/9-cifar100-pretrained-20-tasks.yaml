dataset: cifar100
protocols: {base: 5, steps: 19}
methods: [simplecil, ease]
reference: false
keep_checkpoints: last
