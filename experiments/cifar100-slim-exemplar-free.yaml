# Every exemplar-free method on the slim recipe, with RAD's ablation and strata's.
dataset: cifar100
recipe: slim
protocols: {base: 50, steps: 10}
keep_checkpoints: last
methods:
  - feat-star
  - rad
  - {name: rad, set: {method.kl_scale: 10, method.relative_kl: false, method.clip_norm: null}}
  - strata
  - {name: strata, set: {method.mirror: false}}
  - {name: strata, set: {method.views: 4}}
  - {name: fecam, set: {method.base: rotation}}
  - finetune
  - fetril
  - deesil
  - pass
  - ssre
  - sdc
  - abd
  - il2a
  - muc
  - ewc
  - lwf-mc
  - {name: lucir, set: {memory.per_class: 0}}
  - {name: lwf, set: {memory.per_class: 0}}
  - acil
  - fecam
  - joint
  - {name: rad, set: {method.rotation: false}}
  - {name: rad, set: {method.distillation: false}}
  - {name: rad, set: {method.rotation: false, method.distillation: false}}
