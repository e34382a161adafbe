# Transformer-Tiny (Wu et al., ACL 2021), English to German. DATA is the authors' tokenised and
# segmented Multi30k; recipes/multi30k_tiny.sh prepares it.
defaults:
  - optimization: inverse_sqrt

pipeline:
  balance: [10, 2]  # The output layer is half of the work.
  chunks: 4
data:
  source_lang: en
  target_lang: de
  bpe: none
  max_tokens: 4096
model:
  encoder_layers: 4
  encoder_embed_dim: 128
  encoder_ffn_embed_dim: 256
  encoder_attention_heads: 4
  decoder_layers: 4
  decoder_attention_heads: 4
  dropout: 0.3
  share_all_embeddings: true
optimization:
  lr: 5e-3
  warmup_updates: 2000
  clip_norm: 25
  update_freq: [2]  # The paper's two GPUs.
  max_update: 8000
validation:
  patience: 10
generation:
  beam: 5
  remove_bpe: "@@ "
  sacrebleu_tokenizer: none
checkpoint:
  save_dir: checkpoints/multi30k_tiny
  keep_last_epochs: 10
