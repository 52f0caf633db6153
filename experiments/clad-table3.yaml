# CLAD, Table 3: how similarity is measured.
name: clad-paper
recipe: clad
dataset: cifar100
protocols: {base: 50, steps: 5}
seeds: [0, 1, 2]
reference: false
keep_checkpoints: last
methods:
  - lucir
  - {name: lucir, with: clad, set: {clad.similarity: oracle, clad.proportion: 0.05}}
  - {name: lucir, with: clad, set: {clad.similarity: logit, clad.proportion: 0.05}}
  - {name: lucir, with: clad, set: {clad.similarity: cosine, clad.proportion: 0.05}}
  - {name: lucir, with: clad, set: {clad.similarity: oracle, clad.proportion: 0.1}}
  - {name: lucir, with: clad, set: {clad.similarity: logit, clad.proportion: 0.1}}
  - {name: lucir, with: clad, set: {clad.similarity: cosine, clad.proportion: 0.1}}
