defaults: [paper, _self_]
task: segment
metric: micro_iou
