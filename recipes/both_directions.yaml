# The first step of multi30k_tiny_best.sh. Every pair is learned both ways, which holds overfitting
# off for now, so there is no R-Drop yet. The second step starts from the moving average.
defaults:
  - multi30k_tiny_best

data:
  max_tokens: 4096
model:
  dropout: 0.15
  attention_dropout: 0.0
optimization:
  lr: 7e-3
  lr_scheduler: fixed
  max_update: 0
  max_epoch: 10
  rdrop_alpha: 0
  ema_decay: 0.99
checkpoint:
  save_dir: checkpoints/both_directions
