# The cold-start methods in 10 equal tasks on the slim recipe. fecam, ldc and adc share one base model.
dataset: cifar100
recipe: slim
protocols: {base: 10, steps: 9}
methods: [fecam, efc++, adagauss, ldc, adc]
reference: false
keep_checkpoints: last
