# DINOv2-S and MiniLM, which need no licence. It trains in minutes on two CPU cores.
defaults: [paper, _self_]
cafe: {encoders: neither, train_upsampler: true}
optim: {lr: 2e-3, clip: 1}
train: {steps: 400, checkpoint_every: 200, validate_every: 100, log_every: 20}
