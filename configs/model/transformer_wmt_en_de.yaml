# @package _global_
# Another name for transformer.
model:
  arch: transformer_wmt_en_de
  encoder_layers: 6
  encoder_embed_dim: 512
  encoder_ffn_embed_dim: 2048
  encoder_attention_heads: 8
  encoder_normalize_before: false
  decoder_layers: 6
  decoder_embed_dim: ${model.encoder_embed_dim}
  decoder_ffn_embed_dim: ${model.encoder_ffn_embed_dim}
  decoder_attention_heads: 8
  decoder_normalize_before: false
