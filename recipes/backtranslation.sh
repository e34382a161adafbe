#!/bin/sh
# German to English from 10,000 pairs of Multi30k, with and without back-translation. The English
# of the other 19,000 pairs stands for monolingual text.
#
#     backtranslation.sh TEXT [flags of train]
#
# TEXT has train.de, train.en, valid.* and test.*, uncompressed.
set -eu
text=${1:?give a folder with train, valid and test text in .de and .en}
shift

real=data/backtranslation/real
made=data/backtranslation/made
runs=checkpoints/backtranslation
mkdir -p $real $made
for lang in de en; do
  head -n 10000 "$text/train.$lang" > $real/train.$lang
  cp "$text/valid.$lang" "$text/test.$lang" $real
done
tail -n +10001 "$text/train.en" > $made/train.en

train() {
  pipetrain train --config multi30k.yaml --pipeline-balance 8 --dropout 0.2 \
    --validate-interval 1000 --validate-interval-updates 250 "$@"
}
train $real -s de -t en --save-dir $runs/baseline "$@"
train $real -s en -t de --save-dir $runs/reverse "$@"

pipetrain translate --path $runs/reverse --input $made/train.en --output $made/train.de \
  --sampling --sampling-topk 10 --beam 1

train "data.corpora=[{path: $real, weight: 1}, {path: $made, weight: 1}]" -s de -t en \
  --save-dir $runs/mixed "$@"
pipetrain evaluate $real --path $runs/mixed --baseline $runs/baseline
