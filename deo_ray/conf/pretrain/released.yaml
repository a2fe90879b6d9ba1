# What the authors' released code does where it differs from the supplement.
defaults: [paper, _self_]
loss: {gamma: 0.5, a1: 0.5, a2: 0.25, a3: 0.25}
views: {altered_rgb_in_multispectral: true}
optim: {clip_each_tensor: true}
