# strata beside RanPAC without tuning, on the same weights. No setting of either was chosen on CUB.
dataset: cub200
protocols: {base: 20, steps: 9}
backbone: timm/vit_base_patch16_224.augreg_in21k
methods: [{name: ranpac, set: {method.tuning: none}}, strata]
reference: false
keep_checkpoints: last
