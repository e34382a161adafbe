"""The commands of fairseq's examples for translation, with other paths and at a tiny size."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from pipetrain.data.corpora.indexed import Sentences
from pipetrain.data.tokenizers.dictionary import Dictionary
from pipetrain.data.tokenizers.subwords import dictionary_vocabulary
from tests.command import in_process, metrics
from tests.fairseq.parity import FIXTURES

SMALL = " ".join(
    f"--{side}-layers 1 --{side}-embed-dim 16 --{side}-ffn-embed-dim 16 --{side}-attention-heads 2"
    for side in ("encoder", "decoder")
)
SHORT = "--max-len-b 12"
BLEU = r"Generate test with beam=\d: BLEU4 = \d+\.\d\d, .*reflen=\d+\)"


def run(command, status=0):
    return in_process(*shlex.split(command), status=status).stdout


def fields(output, kind):
    return [line.split("\t")[-1] for line in output.splitlines() if line.startswith(f"{kind}-")]


def write(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), "utf-8")


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    """Tokenised and segmented, as the examples' scripts leave it."""
    monkeypatch.chdir(tmp_path)
    Path("text").mkdir()
    for lang in ("de", "en"):
        words = Dictionary.load(FIXTURES / f"joined/dict.{lang}.txt")
        side = dictionary_vocabulary(len(words), len(words)).source
        for split, count in [("train", 100), ("valid", 8), ("test", 8)]:
            rows = Sentences(FIXTURES / f"joined/{split}.de-en.{lang}", side)
            lines = (" ".join(words.symbols[t] for t in rows[n][:-1]) for n in range(count))
            write(f"text/{split}.{lang}", lines)


def test_iwslt():
    run("""prepare --source-lang de --target-lang en
        --trainpref text/train --validpref text/valid --testpref text/test
        --destdir data-bin/iwslt14.tokenized.de-en --workers 20""")
    run(f"""train data-bin/iwslt14.tokenized.de-en
        --arch transformer_iwslt_de_en --share-decoder-input-output-embed
        --optimizer adam --adam-betas '(0.9, 0.98)' --clip-norm 0.0
        --lr 5e-4 --lr-scheduler inverse_sqrt --warmup-updates 4000
        --dropout 0.3 --weight-decay 0.0001
        --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --max-tokens 4096
        --eval-bleu --eval-bleu-args '{{"beam": 5, "max_len_a": 1.2, "max_len_b": 10}}'
        --eval-bleu-detok moses --eval-bleu-remove-bpe --eval-bleu-print-samples
        --best-checkpoint-metric bleu --maximize-best-checkpoint-metric {SMALL} --max-epoch 1""")
    output = run(f"""generate data-bin/iwslt14.tokenized.de-en
        --path checkpoints/checkpoint_best.pt --batch-size 128 --beam 5 --remove-bpe {SHORT}""")
    assert re.fullmatch(BLEU, output.splitlines()[-1]) and len(fields(output, "H")) == 8
    # As in fairseq, the run's --eval-bleu-detok does not apply.
    expected = Path("text/test.en").read_text("utf-8").replace("@@ ", "").splitlines()
    known = [
        pair for pair in zip(fields(output, "T"), expected, strict=True) if "unk" not in pair[0]
    ]
    assert known and all(ours == given for ours, given in known)


def test_scaling_nmt():
    run("""prepare --source-lang en --target-lang de
        --trainpref text/train --validpref text/valid --testpref text/test
        --destdir data-bin/wmt16_en_de_bpe32k --nwordssrc 32768 --nwordstgt 32768
        --joined-dictionary --workers 20""")
    run(f"""train data-bin/wmt16_en_de_bpe32k
        --arch transformer_vaswani_wmt_en_de_big --share-all-embeddings
        --optimizer adam --adam-betas '(0.9, 0.98)' --clip-norm 0.0
        --lr 0.0005 --lr-scheduler inverse_sqrt --warmup-updates 4000 --warmup-init-lr 1e-07
        --dropout 0.3 --weight-decay 0.0
        --criterion label_smoothed_cross_entropy --label-smoothing 0.1
        --max-tokens 3584 --fp16 --update-freq 16 {SMALL} --max-epoch 2""")
    epochs = " ".join(f"checkpoints/checkpoint{epoch}.pt" for epoch in (1, 2))
    run(f"average {epochs} --output checkpoint.avg10.safetensors")
    output = run(f"""generate data-bin/wmt16_en_de_bpe32k --path checkpoint.avg10.pt
        --beam 4 --lenpen 0.6 --remove-bpe {SHORT}""")
    assert re.fullmatch(BLEU, output.splitlines()[-1])
    assert len(fields(output, "H")) == 8 and "@@ " not in output


def test_back_translation():
    training = f"""--fp16 --arch transformer_wmt_en_de_big --share-all-embeddings
        --dropout 0.3 --weight-decay 0.0
        --criterion label_smoothed_cross_entropy --label-smoothing 0.1
        --optimizer adam --adam-betas '(0.9, 0.98)' --clip-norm 0.0
        --lr-scheduler inverse_sqrt --warmup-updates 4000 --max-tokens 3584 --update-freq 16
        {SMALL} --max-epoch 1"""
    parallel, made = Path("data-bin/wmt18_en_de"), Path("data-bin/wmt18_en_de_bt")
    run(f"""prepare --joined-dictionary --source-lang en --target-lang de
        --trainpref text/train --validpref text/valid --testpref text/test
        --destdir {parallel} --thresholdtgt 0 --thresholdsrc 0 --workers 20""")
    run(f"""train {parallel} --source-lang de --target-lang en {training} --lr 0.001
        --max-update 30000 --save-dir checkpoints_de_en_parallel""")

    shard, monolingual = "data-bin/wmt18_de_mono/shard00", "text/bpe.monolingual.dedup.00"
    german = Path("text/train.de").read_text("utf-8").splitlines()[:20]
    write(f"{monolingual}.de", german)
    run(f"""prepare --only-source --source-lang de --target-lang en --joined-dictionary
        --srcdict {parallel}/dict.de.txt --testpref {monolingual} --destdir {shard} --workers 20""")
    shutil.copy(parallel / "dict.en.txt", shard)
    output = run(f"""generate --fp16 {shard} --path checkpoints_de_en_parallel/checkpoint_best.pt
        --skip-invalid-size-inputs-valid-test --max-tokens 4096 --sampling --beam 1 {SHORT}""")
    assert fields(output, "S") == german and not fields(output, "T") and "Generate" not in output
    write("bt_data.de", fields(output, "S"))
    write("bt_data.en", fields(output, "H"))
    run(f"""prepare --source-lang en --target-lang de --joined-dictionary
        --srcdict {parallel}/dict.en.txt --trainpref bt_data --destdir {made} --workers 20""")

    (both := Path("data-bin/wmt18_en_de_para_plus_bt")).mkdir()
    for pattern in ("dict.*", "*.bin", "*.idx"):
        for file in parallel.glob(pattern):
            (both / file.name).symlink_to(file.absolute())
    for file in [*made.glob("train.*.bin"), *made.glob("train.*.idx")]:
        (both / file.name.replace("train", "train1")).symlink_to(file.absolute())
    run(f"""train {both} --upsample-primary 16 --source-lang en --target-lang de {training}
        --lr 0.0007 --max-update 100000 --save-dir checkpoints_en_de_parallel_plus_bt""")
    (epoch,) = metrics("checkpoints_en_de_parallel_plus_bt", "train")
    assert round(epoch["bsz"] * epoch["num_updates"]) == 16 * 100 + 20

    output = run(f"""translate {parallel}
        --path checkpoints_en_de_parallel_plus_bt/checkpoint_best.pt
        -s en -t de --beam 5 --remove-bpe --buffer-size 1024 --max-tokens 8000
        --input text/test.en {SHORT}""")
    assert len(output.splitlines()) == 8 and "@@ " not in output
