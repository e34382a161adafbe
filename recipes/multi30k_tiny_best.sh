#!/bin/sh
# Transformer-Tiny on Multi30k, English to German, with the text and the sizes of multi30k_tiny.sh.
# It first learns both directions, and then one with R-Drop.
#
#     multi30k_tiny_best.sh TEXT [flags of train]
#
# TEXT is the folder data/multi30k-en-de of github.com/LividWo/Revisit-MMT.
set -eu
text=${1:?give the folder data/multi30k-en-de of github.com/LividWo/Revisit-MMT}
shift

pipetrain prepare -s en -t de --bpe none --joined-dictionary --destdir data/multi30k_tiny \
  --trainpref "$text/train" --validpref "$text/valid" --testpref "$text/test.2016"

# A source's language says which way to translate, so no tag is needed.
# Unlike cat, awk ends a file's last line.
awk 1 "$text/train.en" "$text/train.de" > data/both.en
awk 1 "$text/train.de" "$text/train.en" > data/both.de
pipetrain prepare -s en -t de --bpe none --joined-dictionary --destdir data/both_directions \
  --trainpref data/both --validpref "$text/valid" --srcdict data/multi30k_tiny/dict.en.txt
pipetrain train data/both_directions --config "$(dirname "$0")/both_directions.yaml" "$@"

pipetrain train data/multi30k_tiny --config multi30k_tiny_best.yaml \
  --finetune-from-model checkpoints/both_directions/checkpoint_last.safetensors "$@"
pipetrain evaluate data/multi30k_tiny --split test \
  --path checkpoints/multi30k_tiny_best/checkpoint_last.safetensors
