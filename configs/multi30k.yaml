# A small German-to-English model on Multi30k, in two stages. The corpus is fetched on first use.
defaults:
  - optimization: inverse_sqrt

pipeline:
  balance: [4, 4]  # The encoder, then the decoder.
data:
  path: data/multi30k
  corpus: multi30k
  source_lang: de
  target_lang: en
  vocab_size: 4000
  max_tokens: 2048
model:
  encoder_layers: 2
  encoder_embed_dim: 128
  encoder_ffn_embed_dim: 512
  encoder_attention_heads: 4
  decoder_layers: 2
  decoder_attention_heads: 4
  dropout: 0.1
  share_all_embeddings: true
optimization:
  lr: 2e-3
  warmup_updates: 300
  weight_decay: 1e-4
  max_update: 2000
validation:
  eval_bleu: true
  eval_bleu_print_samples: true
checkpoint:
  save_dir: checkpoints/multi30k
  best_checkpoint_metric: bleu
  no_epoch_checkpoints: true
