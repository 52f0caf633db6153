# LUCIR and PODNet on the network, and with the schedules, of their own papers.
dataset: cifar100
recipe: clad
backbone: resnet32
protocols: {base: 50, steps: 5}
methods:
  - {name: lucir, set: {method.imprint: true}}
  - name: podnet
    set:
      recipe.augment.brightness: 0.247
      recipe.base.decay: cosine
      recipe.base.milestones: []
      recipe.later.decay: cosine
      recipe.later.milestones: []
reference: false
keep_checkpoints: last
