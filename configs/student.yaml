# A student for --teacher. The encoder reads a sentence once and the decoder runs for every token,
# so the depth is in the encoder (Kasai et al., 2021). It has 4.6 million weights.
data:
  vocab_size: 4000
  max_tokens: 2048
model:
  encoder_layers: 6
  encoder_embed_dim: 192
  encoder_ffn_embed_dim: 768
  encoder_attention_heads: 6
  encoder_normalize_before: true
  decoder_layers: 2
  decoder_attention_heads: 6
  decoder_normalize_before: true
  share_all_embeddings: true
  dropout: 0.1
optimization:
  optimizer: muon
  lr: 6e-3
  muon_momentum: 0.9
  adam_betas: [0.9, 0.98]
  weight_decay: 0.2
  label_smoothing: 0.1
  clip_norm: 1
  lr_scheduler: polynomial_decay
  warmup_updates: 100
  max_epoch: 6
validation:
  eval_bleu: true
  validate_interval: 2
checkpoint:
  save_dir: checkpoints/student
  best_checkpoint_metric: bleu
  no_epoch_checkpoints: true
