# The RAD paper's hardest protocol on the slim recipe. All share one base model.
dataset: tinyimagenet
recipe: slim
protocols: {base: 50, steps: 25}
keep_checkpoints: last
methods:
  - rad
  - {name: rad, set: {method.kl_scale: 10, method.relative_kl: false, method.clip_norm: null}}
  - strata
  - {name: strata, set: {method.mirror: false}}
  - {name: fecam, set: {method.base: rotation}}
