# Ungated, and about ten minutes on two CPU cores.
student: {size: swin_small}
teacher: {name: vit_small_patch14_dinov2.lvd142m, size: 56}
views: {global_size: 64, local_size: 32, local_count: 2, local_area: [0.15, 0.4]}
projection: {hidden: 256, width: 64, ema: 0.98}
loss: {gamma: 0.1}
optim: {lr: 2e-3, lr_batch: null, final_weight_decay: 0.04}
train: {steps: 600, batch_size: 32, checkpoint_every: 200, log_every: 20}
