# FOSTER on ResNet-32 with its authors' settings. Their figures score the two-backbone network.
dataset: cifar100
protocols: {base: 50, steps: 5}
methods:
  - {name: foster, set: {method.predictor: boosted}}
reference: false
keep_checkpoints: last
