"""The quick config beside fairseq's small Multi30k recipe: time, and BLEU on the validation set.

    python benchmarks/quick.py DATA --workdir FOLDER --trials de-en:1 de-en:2 en-de:1

DATA is Multi30k with a vocabulary of 4,000. A trial names a direction and a seed. The time is that
of the whole command, with no validation. `pipetrain evaluate` then scores both models alike.
"""

import json
import shutil

import cases
import measure
from measure import PIPETRAIN

SEARCH = ["--split", "valid", "--beam", 5, "--max-len-a", 1.2, "--max-len-b", 10]


def main() -> None:
    parser = cases.common_parser(__doc__)
    parser.add_argument("--trials", nargs="+", default=["de-en:1", "de-en:2", "en-de:1"])
    args = parser.parse_args()
    commands = {
        "pt": [*cases.fairseq(args, "train"), *cases.FLAGS["small"], "--max-update", 2000],
        "safetensors": [*PIPETRAIN, "train", "--config", "multi30k_quick.yaml"],
    }
    print(measure.machine(), end="\n\n")
    print("| Trial | fairseq, seconds | BLEU | pipetrain, seconds | BLEU | Share of the time |")
    print("| --- | --- | --- | --- | --- | --- |")
    for trial in args.trials:
        direction, seed = trial.split(":")
        source, target = direction.split("-")
        data = [args.data, "-s", source, "-t", target, *cases.device_flags(args)]
        seconds, cells = [], [f"{direction}, seed {seed}"]
        for ending, command in commands.items():
            folder = args.workdir / f"quick/{direction}-{seed}-{ending}"
            shutil.rmtree(folder, ignore_errors=True)  # Both tools would resume.
            flags = ["--seed", seed, "--save-dir", folder, "--no-epoch-checkpoints"]
            done = measure.run([*command, *data, *flags, "--disable-validation"], args.cores)
            model = ["--path", folder / f"checkpoint_last.{ending}"]
            scores = measure.run([*PIPETRAIN, "evaluate", *data, *model, *SEARCH, "--json"])
            seconds.append(done.seconds)
            bleu = json.loads(scores.output.splitlines()[0])["bleu"]
            cells += [f"{done.seconds:.0f}", f"{bleu:.2f}"]
        print(f"| {' | '.join(cells)} | {seconds[1] / seconds[0]:.1%} |", flush=True)


if __name__ == "__main__":
    main()
