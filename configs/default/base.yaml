# For millions of pairs on a GPU: the base model of Vaswani et al. (2017). It has not been tuned.
data:
  vocab_size: 32000
  max_tokens: 16384
  augment_case: 0.05
model:
  encoder_layers: 6
  encoder_embed_dim: 512
  encoder_ffn_embed_dim: 2048
  encoder_attention_heads: 8
  encoder_normalize_before: true
  decoder_layers: 6
  decoder_attention_heads: 8
  decoder_normalize_before: true
  share_all_embeddings: true
  dropout: 0.1
optimization:
  optimizer: muon
  lr: 2e-3
  muon_momentum: 0.95
  weight_decay: 0.05
  warmup_updates: 1000
  max_epoch: 8
