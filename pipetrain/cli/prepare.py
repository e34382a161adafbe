"""`pipetrain prepare`: tokenise a corpus into a folder that fairseq can read too."""

import argparse
from pathlib import Path

from pipetrain.errors import UserError
from pipetrain.schema import Config

_SPLITS = ("train", "valid", "test")
_SIDES = {"src": "source", "tgt": "target"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        nargs="?",
        metavar="CORPUS",
        help="multi30k, iwslt14 or synthetic; leave it out to prepare your own text",
    )
    group = parser.add_argument_group("Preparing")
    for split in _SPLITS:
        several = "" if split == "train" else f"; P,Q gives the splits {split} and {split}1"
        group.add_argument(
            f"--{split}pref", metavar="P", help=f"{split} text in P.LANG or P.LANG.gz{several}"
        )
    group.add_argument("--destdir", metavar="DIR", help="the folder to write; data-bin by default")
    for short, side in _SIDES.items():
        group.add_argument(f"--{short}dict", metavar="FILE", help=f"reuse this {side} dictionary")
        group.add_argument(
            f"--threshold{short}",
            type=int,
            default=0,
            metavar="N",
            help=f"{side} symbols seen fewer than N times are unknown",
        )
        group.add_argument(
            f"--nwords{short}",
            type=int,
            default=-1,
            metavar="N",
            help=f"keep at most N {side} symbols",
        )
    group.add_argument(
        "--workers", type=int, metavar="N", help="processes; one for each core by default, up to 8"
    )


def run(args: argparse.Namespace, config: Config) -> None:
    from pipetrain.data.corpora.bitext import Bitext, check_languages, text_files
    from pipetrain.data.known.named import NAMES, prepare_known
    from pipetrain.data.preparing.folder import prepare_text
    from pipetrain.data.preparing.learning import DictionaryRule, Recipe
    from pipetrain.data.tokenizers.segmenter import Segmenter

    data, name = config.data, args.name or config.data.corpus
    destdir = _path(args.destdir or data.path or "data-bin")
    if args.workers is not None and args.workers < 1:
        raise UserError(f"--workers must be at least 1, but found {args.workers}.")
    rules = (
        DictionaryRule(args.srcdict and _path(args.srcdict), args.thresholdsrc, args.nwordssrc),
        DictionaryRule(args.tgtdict and _path(args.tgtdict), args.thresholdtgt, args.nwordstgt),
    )
    prefixes = {split: prefix for split in _SPLITS if (prefix := getattr(args, f"{split}pref"))}
    if name in NAMES and not prefixes:
        prepare_known(name, data, destdir, rules, args.workers)
        return
    source, target = data.source_lang, data.target_lang
    if args.name or not (prefixes and source and target):
        found = f"found the corpus {args.name!r}. " if args.name else "nothing to prepare. "
        raise UserError(
            f"{found}Expected either one of {', '.join(NAMES)}, or your own text:\n"
            "  pipetrain prepare -s de -t en --trainpref train --validpref valid --destdir DIR"
        )
    if data.archive:
        raise UserError("--from gives a copy of a named corpus. Leave it out for your own text.")
    check_languages(source, target)
    texts = {}
    for split, prefix in prefixes.items():
        # A comma separates prefixes unless it is part of a path that exists.
        whole = split == "train" or text_files(_path(prefix), source)
        for index, part in enumerate([prefix] if whole else prefix.split(",")):
            texts[f"{split}{index or ''}"] = Bitext.find(_path(part), source, target)
    segmenter = Segmenter.requested(data, default="sentencepiece")
    recipe = Recipe(source, target, segmenter, data.vocab_size, data.joined_dictionary, rules)
    prepare_text(texts, recipe, destdir, args.workers)


def _path(text: str) -> Path:
    return Path(text).expanduser()
