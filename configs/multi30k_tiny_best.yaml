# The best Transformer-Tiny that we found, by Multi30k's validation set. The text, vocabulary and
# sizes are those of multi30k_tiny.yaml. recipes/multi30k_tiny_best.sh starts it from a model that
# has learned both directions.
defaults:
  - multi30k_tiny

pipeline:
  balance: null
  chunks: null
data:
  max_tokens: 2048  # Twice in each update, and R-Drop doubles each batch.
model:
  encoder_normalize_before: true
  decoder_normalize_before: true
  dropout: 0.2
  attention_dropout: 0.1
optimization:
  optimizer: muon
  lr: 5e-3
  muon_momentum: 0.9
  weight_decay: 0.1
  lr_scheduler: polynomial_decay
  warmup_updates: 100
  max_update: 4400
  rdrop_alpha: 3
  ema_decay: 0.995
  ema_warmup: false
validation:
  patience: -1
  eval_bleu: true
generation:
  use_ema: true
  lenpen: 1.3
checkpoint:
  save_dir: checkpoints/multi30k_tiny_best
