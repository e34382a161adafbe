# For a model that exists already. It brings its sizes, its vocabulary and its way of decoding.
data:
  max_tokens: 1024
optimization:
  optimizer: adam
  lr: 1e-4  # At a width of 512. T5 and LoRA each take more.
  warmup_updates: 100
  max_epoch: 6
validation:
  validate_first: true
