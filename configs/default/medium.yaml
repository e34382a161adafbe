# For some hundred thousand pairs, and for any more on a CPU. It has not been tuned.
data:
  vocab_size: 8000
  max_tokens: 4096
  augment_case: 0.05
model:
  encoder_layers: 4
  encoder_embed_dim: 256
  encoder_ffn_embed_dim: 1024
  encoder_attention_heads: 4
  encoder_normalize_before: true
  decoder_layers: 4
  decoder_attention_heads: 4
  decoder_normalize_before: true
  share_all_embeddings: true
  dropout: 0.15
optimization:
  optimizer: muon
  lr: 4e-3
  muon_momentum: 0.95
  weight_decay: 0.1
  warmup_updates: 400
  max_epoch: 12
