"""What each --help opens with: a few examples, and the flags that most people need."""

import textwrap
from typing import NamedTuple


class Introduction(NamedTuple):
    examples: dict[str, str]
    """The arguments of each example, by what it does. A line break continues the command."""
    flags: str = ""
    """The arguments to list first, with spaces between them."""


OVERVIEW = Introduction(
    {
        "Try it, without network or GPU": "train --config demo.yaml",
        "Train on corpus/train.de and corpus/train.en": "train corpus -s de -t en --save-dir run",
        "Translate a file": "translate --path run --input news.de --output news.en",
        "Score the model on corpus/test.*": "evaluate corpus --path run",
    }
)

INTRODUCTIONS = {
    "train": Introduction(
        {
            "Train on corpus/train.de and corpus/train.en, with settings to suit them": (
                "train corpus -s de -t en --save-dir run"
            ),
            "Resume that run, and give it more epochs": "train --save-dir run --max-epoch 20",
            "Fine-tune a Hugging Face model with LoRA": (
                "train corpus -s en -t de --save-dir tuned --lora-rank 16\n"
                "--finetune-from-model hf://google-t5/t5-small"
            ),
            "Split a larger model over four GPUs, and report chrF beside BLEU": (
                "train corpus -s de -t en --save-dir big --bf16\n"
                "--arch transformer_vaswani_wmt_en_de_big --pipeline-devices 0,1,2,3\n"
                "--metrics bleu,chrf"
            ),
        },
        "DATA -s -t --save-dir --max-epoch --max-tokens --lr --finetune-from-model --lora-rank "
        "--pipeline-devices --bf16 --metrics --scorer --config --print-config",
    ),
    "evaluate": Introduction(
        {
            "Score a run on the test split of its data": "evaluate --path run",
            "Score other files, and save the scores of each sentence": (
                "evaluate --path run --input news.de --reference news.en\n"
                "--metrics bleu,chrf++,ter --sentence-scores scores.jsonl"
            ),
            "Test whether one model differs from another": (
                "evaluate corpus --path new --baseline old"
            ),
            "Add a metric of your own, which prints a number for each line": (
                "evaluate --path run --scorer './judge {sources} {hypotheses}'"
            ),
        },
        "DATA --path --split --input --reference --output --metrics --scorer --sentence-scores "
        "--baseline --beam --mbr --json",
    ),
    "translate": Introduction(
        {
            "Translate a file": "translate --path run --input news.de --output news.en",
            "Translate standard input with a model from the Hugging Face hub": (
                "translate --path hf://google-t5/t5-small -s en -t de"
            ),
            "Show the two best translations of each line, with their scores": (
                "translate --path run --input news.de --nbest 2 --json"
            ),
            "Draw 16 translations, and write the one that agrees most with the others": (
                "translate --path run --input news.de --mbr 16"
            ),
        },
        "--path --input --output -s -t --beam --nbest --mbr --quantize --json",
    ),
    "score": Introduction(
        {
            "Score each line of news.en as a translation of news.de": (
                "score --path run --input news.de --reference news.en"
            ),
            "Score a table of pairs, and save the result": (
                "score --path run --input pairs.tsv --output scores.txt"
            ),
        },
        "--path --input --reference --output",
    ),
    "generate": Introduction(
        {
            "Translate the test split": "generate data-bin --path run --beam 5 --remove-bpe",
            "Print only sacreBLEU on the validation split, for a fairseq model": (
                "generate data-bin --path model.pt --gen-subset valid\n"
                "--remove-bpe --scoring sacrebleu --quiet"
            ),
        },
        "DATA --path --gen-subset --beam --lenpen --remove-bpe --scoring --quiet",
    ),
    "prepare": Introduction(
        {
            "Download and prepare a known corpus": "prepare multi30k --destdir data/multi30k",
            "Prepare corpus/train.de, corpus/train.en and their validation files": (
                "prepare -s de -t en --trainpref corpus/train\n"
                "--validpref corpus/valid --destdir data-bin"
            ),
            "Clean a table of pairs, and set 1,000 aside for validation": (
                "prepare -s de -t en --trainpref pairs.tsv --destdir cleaned\n"
                "--remove-duplicates --max-length-ratio 3 --hold-out-valid 1000"
            ),
            "Keep the 80% of the pairs that a trained model finds likeliest": (
                "prepare -s de -t en --trainpref crawl --destdir filtered\n"
                "--filter-model run --keep 0.8"
            ),
        },
        "CORPUS -s -t --trainpref --validpref --testpref --destdir --vocab-size "
        "--remove-duplicates --hold-out-valid --filter-model --keep",
    ),
    "plan": Introduction(
        {
            "See the time, memory and disk that a run would take": "plan corpus -s de -t en",
            "Find the best split over four GPUs": (
                "plan corpus -s de -t en --pipeline-devices 0,1,2,3"
            ),
            "Ask whether a model trains on four GPUs of 24 GB, before downloading it": (
                "plan --finetune-from-model hf://facebook/nllb-200-3.3B --bf16\n"
                "--pipeline-devices 0,1,2,3 --pipeline-memory-cap 21 --max-tokens 2048"
            ),
            "See what is left of a run that was stopped": "plan --save-dir run",
        },
        "DATA -s -t --save-dir --max-epoch --max-tokens --finetune-from-model --pipeline-devices "
        "--pipeline-memory-cap --bf16 --path --json --plot",
    ),
    "report": Introduction(
        {
            "Show what a run did": "report run",
            "Compare two runs, and write a page with their curves": (
                "report run longer --html report.html"
            ),
            "Describe a model from the Hugging Face hub, as JSON": (
                "report hf://google-t5/t5-small --json"
            ),
        },
        "RUN_OR_MODEL --json --html",
    ),
    "average": Introduction(
        {
            "Average a run's epoch checkpoints": (
                "average run/checkpoint[0-9]*.safetensors --output mean.safetensors"
            ),
            "Average checkpoints from fairseq": (
                "average checkpoint3[0-9].pt --output mean.safetensors"
            ),
        },
        "CHECKPOINT --output",
    ),
    "export": Introduction(
        {
            "Write a folder that transformers loads": (
                "export --path run --format huggingface --output my-model"
            ),
            "Write a model for CTranslate2, in 8 bits": (
                "export --path run --format ctranslate2 --quantization int8\n--output my-ct2"
            ),
            "Write only the adapters of a LoRA run": (
                "export --path tuned --format peft --output my-adapter"
            ),
        },
        "--path --format --output --quantization",
    ),
}


def format_examples(introduction: Introduction) -> str:
    """Return the examples as lines that can be pasted into a shell."""
    examples = [
        f"# {purpose}.\npipetrain " + arguments.replace("\n", " \\\n  ")
        for purpose, arguments in introduction.examples.items()
    ]
    return "Examples:\n" + textwrap.indent("\n\n".join(examples), "  ")
