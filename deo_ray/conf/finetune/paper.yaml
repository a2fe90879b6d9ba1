# The supplement's evaluation. It does not name the optimiser's other settings; these are AdamW's usual ones.
optim: {lr: 1e-4, lr_batch: null, warmup: 0, weight_decay: 0.01, final_weight_decay: 0.01}
train: {epochs: 50, batch_size: 64}
