# Each trained transformer method beside fine-tuning, with ViT-Ti/16 and one epoch a task.
dataset: cifar100
backbone: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k
protocols: {base: 20, steps: 4}
methods: [finetune, l2p, dualprompt, coda-prompt, ease, ranpac]
base_epochs: 1
epochs: 1
reference: false
keep_checkpoints: last
