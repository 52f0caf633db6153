# Does CLAD help LUCIR, and does it help more with a smaller memory?
dataset: cifar100
recipe: slim
protocols: {base: 50, steps: 5}
methods: [lucir, lucir+clad]
grid: {memory.per_class: [20, 5]}
seeds: [0, 1, 2]
reference: false
keep_checkpoints: last
