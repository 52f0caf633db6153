# CLAD, Table 2: the number of exemplars.
name: clad-paper
recipe: clad
dataset: cifar100
protocols: [{base: 50, steps: 5}, {base: 50, steps: 10}]
methods: [{name: lucir, label: LUCIR}, {name: lucir, with: clad, label: LUCIR + CLAD}]
grid: {memory.per_class: [5, 10, 20, 30, 40]}
seeds: [0, 1, 2]
reference: false
keep_checkpoints: last
