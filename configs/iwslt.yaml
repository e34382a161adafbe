# fairseq's recipe for IWSLT14 German to English. The corpus is fetched on first use.
defaults:
  - model: transformer_iwslt_de_en
  - optimization: inverse_sqrt

data:
  path: data/iwslt14
  corpus: iwslt14
  source_lang: de
  target_lang: en
  max_tokens: 4096
model:
  dropout: 0.3
  share_decoder_input_output_embed: true
optimization:
  lr: 5e-4
  warmup_updates: 4000
  weight_decay: 1e-4
validation:
  eval_bleu: true
  eval_bleu_print_samples: true
  patience: 10  # fairseq's recipe runs until it is stopped.
generation:
  beam: 5
  max_len_a: 1.2
  max_len_b: 10
  remove_bpe: "@@ "
  detok: moses
checkpoint:
  save_dir: checkpoints/iwslt
  best_checkpoint_metric: bleu
  keep_last_epochs: 10
