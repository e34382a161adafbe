#!/bin/sh
# fairseq's published pipeline run, and the same epoch on one device. Compare their `wps`.
# Published: 5,108 to 5,199 target tokens/s on four GPUs of an unstated kind; no BLEU.
#
#     ru_en_pipeline.sh DATA [flags of train]
#
# DATA is a Russian-English folder from `pipetrain prepare` or fairseq-preprocess.
set -eu
data=${1:?give a Russian-English folder from pipetrain prepare or fairseq-preprocess}
shift

epoch() {
  pipetrain train "$data" --arch transformer_iwslt_de_en_pipeline_parallel \
    --share-decoder-input-output-embed --optimizer adam --adam-betas '(0.9, 0.98)' --lr 5e-4 \
    --lr-scheduler inverse_sqrt --warmup-updates 4000 --dropout 0.3 --weight-decay 0.0001 \
    --label-smoothing 0.1 --max-tokens 4096 --disable-validation --max-epoch 1 --no-save "$@"
}

epoch --save-dir checkpoints/ru_en_unsplit --distributed-world-size 1 "$@"
epoch --save-dir checkpoints/ru_en_pipeline --pipeline-balance '[1,3,5,3,3,1]' \
  --pipeline-devices '[0,1,0,2,3,0]' --pipeline-chunks 16 "$@"

grep '"train"' checkpoints/ru_en_unsplit/metrics.jsonl checkpoints/ru_en_pipeline/metrics.jsonl
