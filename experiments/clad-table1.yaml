# CLAD, Table 1. Its S is the classes in a step, and its CwD is lucir+cwd.
name: clad-paper
recipe: clad
protocols:
  - {dataset: cifar100, base: 50, steps: 5}
  - {dataset: cifar100, base: 50, steps: 10}
  - {dataset: cifar100, base: 50, steps: 25}
  - {dataset: imagenet100, base: 50, steps: 5}
  - {dataset: imagenet100, base: 50, steps: 10}
  - {dataset: imagenet100, base: 50, steps: 25}
  - {dataset: imagenet, base: 100, steps: 9}
  - {dataset: imagenet, base: 100, steps: 18}
methods:
  - {name: lwf, label: LwF}
  - {name: icarl, label: iCaRL}
  - {name: bic, label: BiC}
  - {name: lucir, label: LUCIR}
  - {name: lucir, with: clad, label: LUCIR + CLAD}
  - {name: podnet, label: PODNet}
  - {name: podnet, with: clad, label: PODNet + CLAD}
  - {name: lucir, with: cwd, label: CwD}
  - {name: lucir, with: [cwd, clad], label: CwD + CLAD}
seeds: [0, 1, 2]
reference: false
keep_checkpoints: last
