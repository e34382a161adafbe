#!/bin/sh
# IWSLT14 German to English, by fairseq's recipe. Published: 34.5 to 34.9 tokenised BLEU.
#
#     iwslt14.sh [--from de-en.tgz] [other flags of train]
set -eu

pipetrain train --config iwslt.yaml "$@"

# The published figure is on lower-cased, Moses-tokenised text, with fairseq-generate's length limit.
pipetrain evaluate data/iwslt14 --path checkpoints/iwslt --split test \
  --beam 5 --max-len-a 0 --max-len-b 200 --remove-bpe --detok space --sacrebleu-tokenizer none
