# The expansion methods, WA and DER++ in 10 equal tasks, each with the network and the memory of its published figure.
dataset: cifar100
protocols: {base: 0, steps: 10}
methods:
  - {name: wa, set: {memory.total: 7431}}
  - {name: foster, set: {method.predictor: boosted, memory.total: 2000}}
  - name: memo
    set:
      memory.total: 3312
      recipe.base.decay: cosine
      recipe.base.milestones: []
      recipe.later.decay: cosine
      recipe.later.milestones: []
  - derpp
  - {name: der, set: {memory.total: 2000}}
reference: false
keep_checkpoints: last
