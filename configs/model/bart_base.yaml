# @package _global_
# The base model of Lewis et al. (2020).
model:
  arch: bart_base
  encoder_layers: 6
  encoder_embed_dim: 768
  encoder_ffn_embed_dim: 3072
  encoder_attention_heads: 12
  encoder_normalize_before: false
  decoder_layers: 6
  decoder_embed_dim: ${model.encoder_embed_dim}
  decoder_ffn_embed_dim: ${model.encoder_ffn_embed_dim}
  decoder_attention_heads: 12
  decoder_normalize_before: false
  encoder_learned_pos: true
  decoder_learned_pos: true
  layernorm_embedding: true
  no_scale_embedding: true
  activation_fn: gelu
  share_decoder_input_output_embed: true
  share_all_embeddings: true
