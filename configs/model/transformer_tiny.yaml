# @package _global_
# A toy for trying things out. Transformer-Tiny of Wu et al. is in multi30k_tiny.yaml.
model:
  arch: transformer_tiny
  encoder_layers: 2
  encoder_embed_dim: 64
  encoder_ffn_embed_dim: 64
  encoder_attention_heads: 2
  encoder_normalize_before: false
  decoder_layers: 2
  decoder_embed_dim: ${model.encoder_embed_dim}
  decoder_ffn_embed_dim: ${model.encoder_ffn_embed_dim}
  decoder_attention_heads: 2
  decoder_normalize_before: false
