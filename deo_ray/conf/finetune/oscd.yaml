defaults: [paper, _self_]
task: change
metric: change_f1
data: {validation: null}  # it has no validation split
