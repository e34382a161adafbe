# @package _global_
# transformer_wmt_en_de_big whose feed-forward layers start from Xavier weights.
model:
  arch: transformer_wmt_en_de_big_pipeline_parallel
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
  attention_dropout: 0.1
