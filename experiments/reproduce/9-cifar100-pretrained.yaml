# The transformer methods, each with the weights and the tasks of its published figure.
dataset: cifar100
protocols: {base: 10, steps: 9}
methods:
  - {name: ranpac, set: {method.tuning: none}}
  - {name: ranpac, set: {method.tuning: none, method.expansion: 0}}
  - {name: simplecil, set: {backbone.crop_fraction: 1}}
  - ranpac
  - {name: l2p, set: &tuned {backbone.name: timm/vit_base_patch16_224.augreg_in21k_ft_in1k}}
  - {name: dualprompt, set: *tuned}
  - {name: coda-prompt, set: *tuned}
reference: false
keep_checkpoints: last
