# The supplement's settings, which are the defaults of the dataclasses: 64 images on each of 16 GPUs.
train:
  micro_batch_size: 64
