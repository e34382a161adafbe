# English to German and to Russian in one small model. multilingual.sh lays the text out.
defaults:
  - multi30k

pipeline:
  balance: [8]
data:
  corpora:
    - {path: "${oc.env:MULTI30K}", source_lang: en, target_lang: de, name: multi30k}
    - {path: data/tatoeba, source_lang: en, target_lang: ru}
  sampling_temperature: 2
  vocab_size: 6000
model:
  dropout: 0.15
optimization:
  max_update: 2500
checkpoint:
  save_dir: checkpoints/multilingual
