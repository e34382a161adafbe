#!/bin/sh
# Transformer-Tiny's best recipe on Multi30k, English to German, scored as multi30k_tiny.sh is.
#
#     multi30k_tiny_best.sh TEXT [flags of train]
#
# TEXT is the folder data/multi30k-en-de of github.com/LividWo/Revisit-MMT.
set -eu
text=${1:?give the folder data/multi30k-en-de of github.com/LividWo/Revisit-MMT}
shift

# The recipe learns subwords of its own, so the authors' are joined again.
mkdir -p data/multi30k_words
for split in train valid test.2016; do
  for lang in en de; do
    sed 's/@@ //g' "$text/$split.$lang" > "data/multi30k_words/${split%.2016}.$lang"
  done
done

pipetrain train data/multi30k_words --config multi30k_tiny_best.yaml --sacrebleu-tokenizer none "$@"
pipetrain evaluate data/multi30k_words --split test \
  --path checkpoints/multi30k_tiny_best/checkpoint_last.safetensors
