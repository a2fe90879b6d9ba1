defaults: [paper, _self_]
task: segment
metric: macro_iou
