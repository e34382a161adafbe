"""The flags of fairseq 0.12.2's translation task that are not keys of the schema.

In these lists `--flag=` takes a value, and `--flag=a|b` must have one of those values.
"""

import contextlib

from pipetrain.errors import UserError

# fairseq_settings.py turns these flags into keys.
_TRANSLATED = """
    --amp --amp-init-scale= --amp-scale-window= --memory-efficient-fp16 --memory-efficient-bf16
    --no-progress-bar --checkpoint-activations --offload-activations --continue-once=
    --distributed-world-size= --heartbeat-timeout= --decoder-output-dim=
    --pipeline-encoder-balance= --pipeline-encoder-devices=
    --pipeline-decoder-balance= --pipeline-decoder-devices=
    --eval-bleu-args= --eval-bleu-detok-args= --eval-tokenized-bleu --unnormalized
    --criterion=label_smoothed_cross_entropy|cross_entropy|label_smoothed_cross_entropy_with_rdrop
    --scoring=sacrebleu|bleu|chrf --ema-seed-model=
    --report-accuracy --aim-repo= --aim-run-hash= --azureml-logging --amp-batch-retries=
"""

# These flags choose how fairseq does its work, or only tune something that is refused below.
_IDLE = """
    --reset-logging
    --quiet --suppress-crashes --empty-cache-freq= --all-gather-list-size=
    --use-plasma-view --plasma-path= --fp16-no-flatten-grads --on-cpu-convert-precision
    --use-old-adam --export --min-params-to-wrap=
    --pipeline-model-parallel --distributed-no-spawn --distributed-num-procs= --nprocs-per-node=
    --distributed-backend= --distributed-port= --local_rank= --local-rank= --bucket-cap-mb=
    --ddp-backend=c10d|no_c10d|legacy_ddp|pytorch_ddp|fully_sharded --find-unused-parameters
    --gradient-as-bucket-view --fast-stat-sync --broadcast-buffers --zero-sharding=
    --no-reshard-after-forward --fp32-reduce-scatter --cpu-offload --use-sharded-state
    --not-fsdp-flatten-parameters --slowmo-momentum= --slowmo-base-algorithm= --localsgd-frequency=
    --num-workers= --data-buffer-size= --buffer-size= --required-seq-len-multiple=
    --left-pad-source --left-pad-target
    --ignore-unused-valid-subsets --fixed-validation-seed= --gen-subset=
    --load-checkpoint-on-all-dp-ranks
    --write-checkpoints-asynchronously --save-async
    --sacrebleu --no-early-stop --no-beamable-mm --no-seed-provided --diverse-beam-strength=
    --lm-weight= --retain-dropout-modules= --sentencepiece-alpha=
    --adaptive-softmax-dropout= --adaptive-softmax-factor= --tie-adaptive-weights
    --tie-adaptive-proj --quant-noise-pq-block-size= --base-sublayers= --base-shuffle=
    --ema-fp32
    --pooler-dropout= --pooler-activation-fn= --spectral-norm-classification-head
"""

# Only the value shown is implemented, and any other would change results.
_ONE_WAY = """
    --task=translation --dataset-impl=mmap --model-parallel-size=1 --checkpoint-shard-count=1
    --fp16-scale-tolerance=0 --ddp-comm-hook=none --distributed-rank=0 --device-id=0
    --curriculum=0 --num-shards=1 --shard-id=0 --num-batch-buckets=0
    --ignore-prefix-size=0 --optimizer-overrides={} --model-overrides={}
    --keep-interval-updates-pattern=-1
    --quant-noise-pq=0 --quant-noise-scalar=0
    --base-layers=0 --num-embedding-chunks=1
    --prefix-size=0 --diverse-beam-groups=-1 --diversity-rate=-1 --bpe-separator=@@
    --padding-factor=8 --pad=1 --eos=2 --unk=3
"""

REFUSED = frozenset(
    """
    --tpu --user-dir --quantization-config-path --threshold-loss-scale --fp16-adam-stats
    --distributed-init-method --fix-batches-to-gpus --use-bmuf
    --combine-valid-subsets --combine-val --max-valid-steps --nval --grouped-shuffling
    --update-epoch-batch-itr --update-ordered-indices-seed --skip-remainder-batch
    --load-alignments --sentence-avg --force-anneal --checkpoint-suffix
    --encoder-embed-path --decoder-embed-path
    --encoder-layers-to-keep --decoder-layers-to-keep --encoder-xformers-att-config
    --decoder-xformers-att-config --adaptive-input --adaptive-softmax-cutoff --char-inputs
    --no-token-positional-embeddings
    --no-cross-attention --cross-self-attention
    --match-source-len --replace-unk --score-reference --constraints
    --print-alignment --print-step --lm-path --retain-dropout --eos-token --decoding-format
    --iter-decode-eos-penalty --iter-decode-max-iter --iter-decode-force-max-iter
    --iter-decode-with-beam --iter-decode-with-external-reranker --retain-iter-history
    --results-path --sacrebleu-char-level
    --moses-no-dash-splits --moses-no-escape --sentencepiece-enable-sampling
    --dict-only --alignfile --align-suffix
    """.split()  # noqa: SIM905
)

_LAUNCH = "Start the ranks with torchrun or srun."
_ADVICE = {
    "--user-dir": "--model-factory takes a model of your own.",
    "--distributed-init-method": _LAUNCH,
    "--distributed-rank": _LAUNCH,
    "--device-id": "Name the device with --pipeline-devices.",
    "--model-parallel-size": "Split the model with --pipeline-balance.",
    "--dataset-impl": "Binarise the text again with fairseq's default, mmap.",
    "--results-path": "It is for pipetrain generate; other commands have --output.",
    "--score-reference": "It is for pipetrain generate; see also pipetrain score.",
    "--sacrebleu-char-level": "Use --sacrebleu-tokenizer char.",
}

# What may follow --remove-bpe; anything else is the next argument.
REMOVE_BPE_VALUES = frozenset(
    ["@@ ", "@@", "subword_nmt", "sentencepiece", "none", "wordpiece", "letter", "silence", "_EOW"]
)


def _parse_listing(listing: str) -> dict[str, list[str] | None]:
    """Return each flag's allowed values: None for a switch, empty for any value."""
    entries = (entry.partition("=") for entry in listing.split())
    return {
        flag: values.replace("|", " ").split() if equals else None
        for flag, equals, values in entries
    }


TRANSLATED = _parse_listing(_TRANSLATED)
IDLE = _parse_listing(_IDLE)
ONE_WAY = _parse_listing(_ONE_WAY)
_ACCEPTED = TRANSLATED | IDLE | ONE_WAY
TAKES_VALUE = dict.fromkeys(sorted(REFUSED), False)
TAKES_VALUE |= {flag: values is not None for flag, values in _ACCEPTED.items()}


def check_supported(flag: str, value: str | None) -> None:
    """Refuse a flag or value that would change results and is not implemented."""
    advice = _ADVICE.get(flag, "Leave it out to run without it.")
    if flag in REFUSED:
        raise UserError(f"fairseq's {flag} is not implemented. {advice}")
    allowed = _ACCEPTED[flag]
    text = str(value)
    with contextlib.suppress(ValueError):
        text = f"{float(text):.17g}"  # 0.0 is 0
    if allowed and text not in allowed:
        raise UserError(
            f"fairseq's {flag} {value} is not implemented, only {' or '.join(allowed)}. {advice}"
        )
