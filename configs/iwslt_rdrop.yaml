# The settings that Liang et al. (2021) published with R-Drop for IWSLT14 German to English.
# They have not been run to the end with pipetrain.
defaults:
  - iwslt

data:
  path: data/iwslt14_joined  # One dictionary serves both languages.
model:
  share_all_embeddings: true
optimization:
  rdrop_alpha: 5
  warmup_init_lr: 1e-7
  max_update: 300000
validation:
  patience: -1
checkpoint:
  save_dir: checkpoints/iwslt_rdrop
