# For a few thousand pairs. Tuned on the validation set of 4,000 pairs of Multi30k.
data:
  vocab_size: 2000
  max_tokens: 2048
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
  dropout: 0.3
optimization:
  optimizer: muon
  lr: 7e-3
  muon_momentum: 0.9
  weight_decay: 0.2
  warmup_updates: 60
  max_epoch: 24
