defaults: [paper, _self_]
task: classify
metric: micro_f1
optim: {lr: 1e-3}
