#!/bin/sh
# Transformer-Tiny on Multi30k, English to German (Wu et al., ACL 2021).
# Published: 41.02 tokenised BLEU on test2016, from the average of the last 10 epochs.
#
#     multi30k_tiny.sh TEXT [flags of train]
#
# TEXT is the folder data/multi30k-en-de of github.com/LividWo/Revisit-MMT.
set -eu
text=${1:?give the folder data/multi30k-en-de of github.com/LividWo/Revisit-MMT}
shift
run=checkpoints/multi30k_tiny

pipetrain prepare -s en -t de --bpe none --joined-dictionary --destdir data/multi30k_tiny \
  --trainpref "$text/train" --validpref "$text/valid" --testpref "$text/test.2016"
pipetrain train data/multi30k_tiny --config multi30k_tiny.yaml "$@"
pipetrain average $run/checkpoint[0-9]*.safetensors --output $run/average.safetensors
pipetrain evaluate data/multi30k_tiny --path $run/average.safetensors --split test
