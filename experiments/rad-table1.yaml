# RAD, Table 1. The paper ran the methods that have its recipe here, and quotes the others, which keep their own.
name: rad-paper
protocols:
  - {dataset: tinyimagenet, base: 100, steps: 5}
  - {dataset: tinyimagenet, base: 100, steps: 10}
  - {dataset: tinyimagenet, base: 100, steps: 20}
  - {dataset: imagenet100, base: 50, steps: 5}
  - {dataset: imagenet100, base: 50, steps: 10}
  - {dataset: imagenet100, base: 40, steps: 20}
  - {dataset: cifar100, base: 50, steps: 5}
  - {dataset: cifar100, base: 50, steps: 10}
  - {dataset: cifar100, base: 40, steps: 20}
reference: false
keep_checkpoints: last
methods:
  - {name: finetune, label: Finetune, recipe: rad}
  - {name: ewc, label: EWC}
  - {name: lwf-mc, label: LwF-MC}
  - {name: deesil, label: DeeSIL}
  - {name: lucir, label: LUCIR, set: {memory.per_class: 0}}
  - {name: muc, label: MUC}
  - {name: sdc, label: SDC}
  - {name: abd, label: ABD}
  - {name: il2a, label: IL2A}
  - {name: pass, label: PASS}
  - {name: ssre, label: SSRE}
  - {name: fetril, label: FeTrIL, recipe: rad}
  - {name: feat-star, label: Feat*, recipe: rad}
  - {name: rad, label: RAD, recipe: rad}
