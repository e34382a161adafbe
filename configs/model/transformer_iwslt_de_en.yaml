# @package _global_
# The base model with half the heads and half the feed-forward width.
model:
  arch: transformer_iwslt_de_en
  encoder_layers: 6
  encoder_embed_dim: 512
  encoder_ffn_embed_dim: 1024
  encoder_attention_heads: 4
  encoder_normalize_before: false
  decoder_layers: 6
  decoder_embed_dim: 512
  decoder_ffn_embed_dim: 1024
  decoder_attention_heads: 4
  decoder_normalize_before: false
