# Every replay method and add-on on the slim recipe, with 20 exemplars a class.
dataset: cifar100
recipe: slim
protocols: {base: 50, steps: 5}
keep_checkpoints: last
methods:
  - podnet
  - podnet+clad
  - bic
  - lucir+cwd
  - lucir+cwd+clad
  - {name: lucir, with: cwd, set: {cwd.pair_gradient: true}}
  - {name: lucir, with: [cwd, clad], set: {cwd.pair_gradient: true}}
  - finetune
  - replay
  - lwf
  - icarl
