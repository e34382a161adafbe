# The quickest way that we found to a small model as good as that of multi30k.yaml. It was tuned on
# Multi30k's validation set. Under three epochs leave no time to overfit, so there is no dropout.
defaults:
  - multi30k

pipeline:
  balance: null
model:
  encoder_normalize_before: true
  decoder_normalize_before: true
  dropout: 0.0
optimization:
  optimizer: muon
  lr: 1e-2
  muon_momentum: 0.85
  weight_decay: 0.2
  lr_scheduler: polynomial_decay
  warmup_updates: 60
  max_update: 720
checkpoint:
  save_dir: checkpoints/multi30k_quick
