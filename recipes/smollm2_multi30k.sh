#!/bin/sh
# Fine-tunes SmolLM2-135M-Instruct from German to English in two stages, on two CPU cores.
#
#     smollm2_multi30k.sh TEXT [flags of train]
#
# TEXT has Multi30k's train, valid and test text, such as train.de and train.en. The run makes 100
# updates on every ninth pair, and is scored on the first 200 test sentences. Add --bf16 where the
# processor has bf16 units. For LoRA, add --lora-rank 16 --lr 1e-3, and perhaps --quantize nf4.
set -eu
text=${1:?give a folder with train, valid and test text in .de and .en}
shift

sample=data/smollm2_multi30k
mkdir -p "$sample"
for lang in de en; do
  awk 'NR % 9 == 0 && NR <= 9 * 3200' "$text/train.$lang" > "$sample/train.$lang"
  head -n 200 "$text/valid.$lang" > "$sample/valid.$lang"
  head -n 200 "$text/test.$lang" > "$sample/test.$lang"
done

pipetrain train "$sample" -s de -t en --cpu \
  --finetune-from-model hf://HuggingFaceTB/SmolLM2-135M-Instruct \
  --pipeline-balance 18,14 --pipeline-chunks 4 --batch-size 32 --max-update 100 \
  --lr 3e-4 --lr-scheduler polynomial_decay --warmup-updates 10 --clip-norm 1 \
  --adam-betas 0.9,0.999 --weight-decay 0 --label-smoothing 0 --bf16=false \
  --eval-bleu=false --validate-first=false --save-dir checkpoints/smollm2_multi30k "$@"
pipetrain evaluate "$sample" --path checkpoints/smollm2_multi30k --split test --cpu \
  --beam 1 --max-len-a 0 --max-len-b 48
