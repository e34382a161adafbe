#!/bin/sh
# Fine-tunes Qwen3-8B with LoRA on two GPUs of 24 GB, and exports it. It has not been run.
#
#     qwen3_8b.sh TEXT SOURCE TARGET [flags of train]
#
# TEXT has train and valid text in the two languages, such as train.de and train.en. If it has
# rejected translations too, such as train.rejected.en, a second run learns to avoid them.
set -eu
text=${1:?give a folder of text} source=${2:?give its source language} target=${3:?give its target}
shift 3

model=checkpoints/qwen3_8b
pipetrain train "$text" -s "$source" -t "$target" --finetune-from-model hf://Qwen/Qwen3-8B \
  --lora-rank 16 --quantize nf4 --pipeline-devices 0,1 --save-dir "$model" "$@"
if [ -e "$text/train.rejected.$target" ]; then
  pipetrain train "$text" -s "$source" -t "$target" --finetune-from-model "$model" --preference cpo \
    --lora-rank 16 --quantize nf4 --pipeline-devices 0,1 --save-dir "${model}_cpo" "$@"
  model=${model}_cpo
fi
pipetrain export --path "$model" --format huggingface --output qwen3-tuned
