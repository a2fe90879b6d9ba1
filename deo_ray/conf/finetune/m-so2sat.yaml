defaults: [paper, _self_]
task: classify
metric: accuracy
optim: {lr: 1e-3}
