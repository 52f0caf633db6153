# The rows of RanPAC's main table that take no gradient step, and strata on the same weights.
dataset: cars
protocols: {base: 16, steps: 9}
backbone: timm/vit_base_patch16_224.augreg_in21k
methods:
  - simplecil
  - {name: ranpac, set: {method.tuning: none, method.expansion: 0}}
  - {name: ranpac, set: {method.tuning: none}}
  - strata
reference: false
keep_checkpoints: last
