# The methods that RAD's Table 1 quotes, each under its own paper's settings.
dataset: cifar100
protocols: {base: 50, steps: 10}
methods: [pass, ssre, il2a, sdc, lwf-mc, ewc, muc, {name: lucir, set: {memory.per_class: 0}}, abd]
reference: false
keep_checkpoints: last
