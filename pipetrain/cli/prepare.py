"""`pipetrain prepare`: tokenise a corpus into a folder that fairseq can read too."""

import argparse
import logging
import math
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pipetrain.errors import UserError
from pipetrain.schema import Config, DataConfig, with_settings
from pipetrain.system.home import expand_home

if TYPE_CHECKING:
    from pipetrain.data.preparing.cleaning import Cleaning
    from pipetrain.data.preparing.filtering import ModelFilter
    from pipetrain.data.tokenizers.interface import Direction
    from pipetrain.data.tokenizers.subwords import SubwordTokenizer

    FilterOpener = Callable[[Direction], ModelFilter]

log = logging.getLogger(__name__)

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
            f"--{split}pref",
            metavar="P",
            help=f"{split} text in P.LANG, or in a table such as P.tsv or P itself{several}",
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
    group.add_argument("--only-source", action="store_true", help="the text has no targets")
    group.add_argument("--path", metavar="MODEL", help="use this trained model's tokeniser")
    _add_cleaning_arguments(parser)


def _add_cleaning_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Cleaning the training text")
    group.add_argument("--remove-duplicates", action="store_true", help="keep each pair once")
    group.add_argument(
        "--max-length-ratio",
        type=float,
        metavar="X",
        help="remove pairs of which one side has over X times the words of the other",
    )
    group.add_argument(
        "--remove-overlap",
        action="store_true",
        help="remove pairs whose source or target occurs in valid or test",
    )
    for split in _SPLITS[1:]:
        group.add_argument(
            f"--hold-out-{split}",
            type=int,
            default=0,
            metavar="N",
            help=f"move N random pairs from train to {split}",
        )
    group.add_argument("--seed", type=int, metavar="N", help="of that draw; 1 by default")
    group.add_argument("--cpu", action="store_true", help="run --filter-model without a GPU")
    group.add_argument(
        "--model-factory", metavar="FACTORY", help="the code of a --filter-model of your own blocks"
    )


def run(args: argparse.Namespace, config: Config) -> None:
    with ExitStack() as stack:
        _prepare(args, config, _filter_opener(args, config, stack))


def _filter_opener(
    args: argparse.Namespace, config: Config, stack: ExitStack
) -> "FilterOpener | None":
    """Check the flags of --filter-model. Return None if it is not given."""
    if not config.data.filter_model:
        if args.model_factory or (config.data.lang_codes and not args.config):
            flag = "--model-factory" if args.model_factory else "--lang-codes"
            raise UserError(f"prepare takes {flag} only for --filter-model. Leave it out.")
        if args.cpu:
            log.info("flags that make no difference here: --cpu")
        return None
    if args.only_source:
        raise UserError("--filter-model scores translations. Leave it out with --only-source.")
    from pipetrain.cli.filter_model import open_filter

    settings = {"common.cpu": args.cpu or config.common.cpu, "model.factory": args.model_factory}
    return partial(open_filter, with_settings(config, settings), stack)


def _prepare(args: argparse.Namespace, config: Config, open_filter: "FilterOpener | None") -> None:
    """Prepare a corpus that is known by name, or the text that the prefix flags point to."""
    from pipetrain.data.corpora.bitext import check_languages
    from pipetrain.data.datasets.registry import CORPUS_NAMES, prepare_named_corpus
    from pipetrain.data.preparing.folder import prepare_text
    from pipetrain.data.preparing.inputs import choose_segmenter, find_texts
    from pipetrain.data.preparing.recipe import DictionaryRule, Recipe

    data, name = config.data, args.name or config.data.corpus
    destdir = expand_home(args.destdir or data.path or "data-bin")
    if args.workers is not None and args.workers < 1:
        raise UserError(f"--workers must be at least 1, but found {args.workers}.")
    srcdict, tgtdict = (file and expand_home(file) for file in (args.srcdict, args.tgtdict))
    rules = (
        DictionaryRule(srcdict, args.thresholdsrc, args.nwordssrc),
        DictionaryRule(tgtdict, args.thresholdtgt, args.nwordstgt),
    )
    prefixes = {split: prefix for split in _SPLITS if (prefix := getattr(args, f"{split}pref"))}
    is_known = name in CORPUS_NAMES and not prefixes
    if args.path and set(rules) != {DictionaryRule()}:
        raise UserError(
            "--path brings the model's dictionaries. Leave out --srcdict, --tgtdict, "
            "--threshold* and --nwords*."
        )
    if given := args.path and _load_tokenizer(args.path, data):
        data = replace(data, source_lang=given.source_lang, target_lang=given.target_lang)
    source, target = data.source_lang, data.target_lang
    if is_known:
        if args.only_source:
            raise UserError(f"--only-source is for your own text, not for {name}. Leave it out.")
        if data.preference:
            raise UserError(f"{name} has no rejected translations. Leave out --preference.")
        cleaning = _cleaning_from_flags(args, _SPLITS, open_filter)
        prepare_named_corpus(str(name), data, destdir, rules, args.workers, cleaning, given)
        return
    if args.name or not (prefixes and source and target):
        fault = "found text, but not both -s and -t" if prefixes else "nothing to prepare"
        if args.name:
            fault = f"found the corpus {args.name!r}"
        raise UserError(
            f"{fault}. Expected either one of {', '.join(CORPUS_NAMES)}, or your own text:\n"
            "  pipetrain prepare -s de -t en --trainpref train --validpref valid --destdir DIR"
        )
    if data.archive:
        raise UserError("--from gives a copy of a named corpus. Leave it out for your own text.")
    check_languages(source, target)
    cleaning = _cleaning_from_flags(args, prefixes, open_filter)
    if (with_rejected := bool(data.preference)) and args.only_source:
        raise UserError("--preference compares translations. Leave it out with --only-source.")
    texts = find_texts(prefixes, (source, target), args.only_source, data.columns, with_rejected)
    first = next(iter(texts.values()))
    segmenter = given.segmenter if given else choose_segmenter(data, rules, first)
    size, joined = data.vocab_size, data.joined_dictionary
    recipe = Recipe(
        source, target, segmenter, size, joined, rules, args.only_source, given, data.augment_case
    )
    prepare_text(texts, recipe, destdir, args.workers, cleaning, with_rejected)


def _cleaning_from_flags(
    args: argparse.Namespace, splits: Collection[str], open_filter: "FilterOpener | None"
) -> "Cleaning | None":
    """Check the cleaning flags against the corpus's `splits`. Return None if none is given."""
    from pipetrain.data.preparing.cleaning import Cleaning

    ratio, sizes = args.max_length_ratio, {"valid": args.hold_out_valid, "test": args.hold_out_test}
    for split, size in sizes.items():
        if size < 0:
            raise UserError(f"--hold-out-{split} must be at least 0, but found {size}.")
        if size and split in splits:
            raise UserError(f"this corpus has a {split} split. Leave out --hold-out-{split}.")
    if ratio is not None and not 1 <= ratio < math.inf:
        raise UserError(f"--max-length-ratio must be at least 1, but found {ratio}. Try 1.5 to 3.")
    if ratio and args.only_source:
        raise UserError("--max-length-ratio compares two sides. Leave it out with --only-source.")
    holds_out = any(sizes.values())
    if args.remove_overlap and not (holds_out or set(splits) - {"train"}):
        raise UserError(
            "--remove-overlap needs something to compare with. "
            "Add --validpref, --testpref, --hold-out-valid or --hold-out-test."
        )
    if args.seed is not None and not holds_out:
        log.info("flags that make no difference here: --seed")
    cleaning = Cleaning(args.remove_duplicates, ratio, args.remove_overlap, *sizes.values())
    cleaning = replace(cleaning, open_filter=open_filter)
    if cleaning == Cleaning():
        return None
    if "train" not in splits:
        raise UserError("only the training text is cleaned, but found none. Give --trainpref.")
    return replace(cleaning, seed=args.seed) if holds_out and args.seed is not None else cleaning


def _load_tokenizer(name: str, data: DataConfig) -> "SubwordTokenizer":
    """Load a trained model's tokenizer for the languages of `data`, reversed if they ask for it."""
    from pipetrain.data.tokenizers.subwords import SubwordTokenizer
    from pipetrain.loading.models import open_model

    tokenizer = open_model(name, with_weights=False).tokenizer
    if tokenizer is None:
        raise UserError(
            f"{name} comes from fairseq, which keeps dictionaries with the data. "
            "Give those to --srcdict and --tgtdict."
        )
    if not isinstance(tokenizer, SubwordTokenizer) or tokenizer.untagged_prefix:
        raise UserError(
            f"{name} is pretrained, or puts a prefix before each source, and a prepared "
            "folder can hold neither. Give the folder of text as DATA: it is tokenised once."
        )
    if data.source_lang == tokenizer.target_lang or data.target_lang == tokenizer.source_lang:
        dictionaries = tokenizer.target_dictionary, tokenizer.source_dictionary
        tokenizer = SubwordTokenizer(
            tokenizer.target_lang, tokenizer.source_lang, *dictionaries, tokenizer.segmenter
        )
    if data.joined_dictionary and tokenizer.source_dictionary != tokenizer.target_dictionary:
        raise UserError(f"{name} has two dictionaries. Leave out --joined-dictionary.")
    langs = data.source_lang or tokenizer.source_lang, data.target_lang or tokenizer.target_lang
    return (
        replace(tokenizer, directions=(), source_prefix="").with_languages(*langs).with_flags(data)
    )
