#!/bin/sh
# A small German-to-English model on Multi30k, in two stages, scored on test_2016_flickr.
# fairseq 0.12.2 with the same settings: 34.93 sacreBLEU (13a, cased).
#
#     multi30k.sh [--from FOLDER] [other flags of train]
set -eu

pipetrain train --config multi30k.yaml "$@"
pipetrain evaluate data/multi30k --path checkpoints/multi30k --split test \
  --beam 5 --max-len-a 1.2 --max-len-b 10
