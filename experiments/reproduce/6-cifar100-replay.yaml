# The rest of the first column of CLAD's Table 1.
dataset: cifar100
recipe: clad
protocols: {base: 50, steps: 5}
methods: [icarl, podnet, podnet+clad, lucir+cwd, bic, lwf]
reference: false
keep_checkpoints: last
