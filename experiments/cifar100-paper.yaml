# The RAD paper's recipe: ResNet-18 and 200 base epochs. It needs a GPU, and trains two base models.
dataset: cifar100
recipe: rad
protocols: {base: 50, steps: 10}
reference: false
keep_checkpoints: last
methods:
  - strata
  - {name: strata, set: {method.mirror: false}}
  - {name: fecam, set: {method.base: rotation}}
  - {name: feat-star, set: {method.rotation: true}}
  - rad
  - {name: rad, set: {method.kl_scale: 10, method.relative_kl: false, method.clip_norm: null}}
  - feat-star
  - fetril
  - deesil
