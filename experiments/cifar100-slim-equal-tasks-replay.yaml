# Replay and expansion methods in 10 equal tasks on the slim recipe, with 2,000 exemplars in total.
dataset: cifar100
recipe: slim
protocols: {base: 0, steps: 10}
set: {memory.total: 2000}
methods: [icarl, der, foster, wa, memo, derpp, finetune, fecam]
reference: false
keep_checkpoints: last
