# A narrow head that trains in minutes on a CPU.
head: {width: 64, balance: 0.5}
optim: {lr: 3e-3, lr_batch: null, warmup: 0.05, weight_decay: 0.01, final_weight_decay: 0.01}
train: {steps: 300, batch_size: 16, checkpoint_every: 100, log_every: 20}
