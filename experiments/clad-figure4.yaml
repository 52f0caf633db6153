# CLAD, Figure 4. The paper's text gives the range of eta, and of the proportions only 0.05 and 0.1.
name: clad-paper
recipe: clad
dataset: cifar100
protocols: {base: 50, steps: 5}
seeds: [0, 1, 2]
reference: false
keep_checkpoints: last
methods:
  - lucir
  # (a) Which old classes are repelled, and how many.
  - {name: lucir, with: clad, set: {clad.classes: most, clad.proportion: 0.05}}
  - {name: lucir, with: clad, set: {clad.classes: most, clad.proportion: 0.1}}
  - {name: lucir, with: clad, set: {clad.classes: most, clad.proportion: 0.2}}
  - {name: lucir, with: clad, set: {clad.classes: most, clad.proportion: 0.5}}
  - {name: lucir, with: clad, set: {clad.classes: least, clad.proportion: 0.05}}
  - {name: lucir, with: clad, set: {clad.classes: least, clad.proportion: 0.1}}
  - {name: lucir, with: clad, set: {clad.classes: least, clad.proportion: 0.2}}
  - {name: lucir, with: clad, set: {clad.classes: least, clad.proportion: 0.5}}
  - {name: lucir, with: clad, set: {clad.classes: random, clad.proportion: 0.05}}
  - {name: lucir, with: clad, set: {clad.classes: random, clad.proportion: 0.1}}
  - {name: lucir, with: clad, set: {clad.classes: random, clad.proportion: 0.2}}
  - {name: lucir, with: clad, set: {clad.classes: random, clad.proportion: 0.5}}
  # (b) The weight; 4 is above.
  - {name: lucir, with: clad, set: {clad.eta: 1}}
  - {name: lucir, with: clad, set: {clad.eta: 2}}
  - {name: lucir, with: clad, set: {clad.eta: 6}}
  - {name: lucir, with: clad, set: {clad.eta: 8}}
  # (c) Each term alone.
  - {name: lucir, with: clad, set: {clad.online: false}}
  - {name: lucir, with: clad, set: {clad.offline: false}}
