# @package _global_
# bart_large with scaled embeddings. The published mBART is also pre-norm, which takes two flags.
model:
  arch: mbart_large
  encoder_layers: 12
  encoder_embed_dim: 1024
  encoder_ffn_embed_dim: 4096
  encoder_attention_heads: 16
  encoder_normalize_before: false
  decoder_layers: 12
  decoder_embed_dim: ${model.encoder_embed_dim}
  decoder_ffn_embed_dim: ${model.encoder_ffn_embed_dim}
  decoder_attention_heads: 16
  decoder_normalize_before: false
  encoder_learned_pos: true
  decoder_learned_pos: true
  layernorm_embedding: true
  no_scale_embedding: false
  activation_fn: gelu
  share_decoder_input_output_embed: true
  share_all_embeddings: true
