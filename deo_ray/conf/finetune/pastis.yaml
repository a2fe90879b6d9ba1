defaults: [paper, _self_]
task: segment
metric: macro_iou
optim: {lr: 1e-1}
