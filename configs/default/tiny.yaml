# For a few thousand pairs. Tuned on Multi30k's validation set, with its first 4,000 pairs.
data:
  vocab_size: 4000
  max_tokens: 1024
model:
  encoder_layers: 2
  encoder_embed_dim: 128
  encoder_ffn_embed_dim: 512
  encoder_attention_heads: 4
  encoder_normalize_before: true
  decoder_layers: 2
  decoder_attention_heads: 4
  decoder_normalize_before: true
  share_all_embeddings: true
  dropout: 0.2
  attention_dropout: 0.1
optimization:
  optimizer: muon
  lr: 1.2e-2
  muon_momentum: 0.85
  weight_decay: 0.25
  rdrop_alpha: 2
  warmup_updates: 60
  max_epoch: 21
