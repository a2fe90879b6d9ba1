# The supplement's settings, which are the defaults of the dataclasses.
train:
  micro_batch_size: 32  # so that 48 GB is enough; the result is that of the whole batch
