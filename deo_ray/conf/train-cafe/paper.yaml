# The paper's run, on `--dataset coco-stuff`. The rate follows one cycle: up for 5% of the run, then down.
optim: {lr: 2e-4, lr_batch: null, warmup: 0.05, first_lr_share: 0.04, final_lr: 8e-10, weight_decay: 0.01, final_weight_decay: 0.01, clip: 0}
train: {steps: 45000, batch_size: 4, checkpoint_every: 2500, validate_every: 5000, log_every: 100}
