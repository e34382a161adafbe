# A long run for some tens of thousands of pairs, chosen on Multi30k's validation set.
# It has the sizes of Transformer-Tiny (Wu et al., ACL 2021), and takes plain text.
data:
  source_lang: en
  target_lang: de
  vocab_size: 10000
  max_tokens: 2048  # Twice in each update, and R-Drop doubles each batch.
  both_directions: true
  both_directions_epochs: 16
model:
  encoder_layers: 4
  encoder_embed_dim: 128
  encoder_ffn_embed_dim: 256
  encoder_attention_heads: 4
  encoder_normalize_before: true
  decoder_layers: 4
  decoder_attention_heads: 4
  decoder_normalize_before: true
  share_all_embeddings: true
  dropout: 0.2
  attention_dropout: 0.1
optimization:
  optimizer: muon
  lr: 7e-3
  muon_momentum: 0.9
  adam_betas: [0.9, 0.98]
  weight_decay: 0.1
  label_smoothing: 0.1
  clip_norm: 25
  lr_scheduler: polynomial_decay
  warmup_updates: 100
  update_freq: [2]
  max_epoch: 88
  rdrop_alpha: 3
  rdrop_start_epoch: 17  # Until then, the second direction holds overfitting off.
  ema_decay: 0.995
  ema_warmup: false
validation:
  eval_bleu: true
  validate_interval: 4
generation:
  beam: 5
  use_ema: true
  lenpen: 1.3
checkpoint:
  save_dir: checkpoints/multi30k_tiny_best
  no_epoch_checkpoints: true
