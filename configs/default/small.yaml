# For some ten thousand pairs. Tuned on Multi30k's validation set.
data:
  vocab_size: 4000
  max_tokens: 2048
  augment_case: 0.05
model:
  encoder_layers: 3
  encoder_embed_dim: 128
  encoder_ffn_embed_dim: 512
  encoder_attention_heads: 4
  encoder_normalize_before: true
  decoder_layers: 3
  decoder_attention_heads: 4
  decoder_normalize_before: true
  share_all_embeddings: true
  dropout: 0.15
optimization:
  optimizer: muon
  lr: 7e-3
  muon_momentum: 0.9
  weight_decay: 0.2
  warmup_updates: 100
  max_epoch: 8
