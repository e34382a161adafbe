# For a decoder-only model. It learned without label smoothing, and overfits in a few epochs.
data:
  max_tokens: 2048  # The prompts count, so this is about 30 sentences.
optimization:
  optimizer: adam
  lr: 1.5e-4  # At a width of 512. LoRA takes more.
  label_smoothing: 0
  warmup_updates: 100
  max_epoch: 3
validation:
  validate_first: true
