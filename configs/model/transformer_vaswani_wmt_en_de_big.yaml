# @package _global_
# The big model of Vaswani et al. (2017), for English to German.
model:
  arch: transformer_vaswani_wmt_en_de_big
  encoder_layers: 6
  encoder_embed_dim: 1024
  encoder_ffn_embed_dim: 4096
  encoder_attention_heads: 16
  encoder_normalize_before: false
  decoder_layers: 6
  decoder_embed_dim: 1024
  decoder_ffn_embed_dim: 4096
  decoder_attention_heads: 16
  decoder_normalize_before: false
  dropout: 0.3
