# Ungated, and about ten minutes on two CPU cores.
student: {size: swin_small}
teacher: {name: vit_small_patch14_dinov2.lvd142m, size: 42}
# Full-strength blur and colour would wipe out the little texture that a 64-pixel chip has.
views: {global_size: 64, local_size: 32, local_count: 2, global_area: [0.5, 1], local_area: [0.15, 0.4], colour: 0.25}
projection: {hidden: 256, width: 64, ema: 0.98}
loss: {gamma: 0.3}  # from the coding_rate sweep. eps 0.5 leads in short runs, and loses at this length
optim: {lr: 1e-3, lr_batch: null, final_weight_decay: 0.04}
train: {steps: 1000, batch_size: 32, checkpoint_every: 250, log_every: 20}
