# Frozen methods on ViT-B/16 (ImageNet-21k), in three class orders. The feature cache leaves two passes over the
# images: one with the centre crop, and one without it for RanPAC.
# Without a network, add `set: {backbone.weights_path: FILE}`.
dataset: cifar100
backbone: timm/vit_base_patch16_224.augreg_in21k
protocols: {base: 10, steps: 9}
methods: [simplecil, {name: ranpac, set: {method.tuning: none}}, fetril, fecam]
grid: {protocol.order_seed: [1993, 1996, 1997]}
reference: false
keep_checkpoints: last
