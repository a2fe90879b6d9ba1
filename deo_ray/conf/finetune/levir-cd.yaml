defaults: [paper, _self_]
task: change
metric: change_f1
