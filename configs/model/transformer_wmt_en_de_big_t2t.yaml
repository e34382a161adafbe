# @package _global_
# The big model, pre-norm and with all three dropouts, as in tensor2tensor.
model:
  arch: transformer_wmt_en_de_big_t2t
  encoder_layers: 6
  encoder_embed_dim: 1024
  encoder_ffn_embed_dim: 4096
  encoder_attention_heads: 16
  encoder_normalize_before: true
  decoder_layers: 6
  decoder_embed_dim: 1024
  decoder_ffn_embed_dim: 4096
  decoder_attention_heads: 16
  decoder_normalize_before: true
  dropout: 0.3
  attention_dropout: 0.1
  activation_dropout: 0.1
