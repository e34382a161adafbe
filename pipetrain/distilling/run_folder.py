"""What distilling keeps in a run's folder. Only the leader uses it.

distilled/                 the corpus that the student trains on
distilled/.origin          what that was made from
.pipetrain-translations/   the teacher's translations of each text, finished or not
"""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pipetrain.data.caching.staging import fingerprint
from pipetrain.distilling.corpus import describe_left_out, write_corpus
from pipetrain.distilling.sources import SourceCorpus, SourceText
from pipetrain.distilling.translations import Translations
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig
from pipetrain.system.atomic_files import check_replaceable_folder, replace_folder

log = logging.getLogger(__name__)

CORPUS = "distilled"
ORIGIN = ".origin"
_TRANSLATIONS = ".pipetrain-translations"


@dataclass(frozen=True)
class Origin:
    """What a distilled corpus was made from. It stands in for inputs that are gone."""

    flags: str = ""
    """A hash of the teacher's flags, as they were typed."""
    teachers: dict[str, str] = field(default_factory=dict)
    """The teacher's fingerprint for each corpus's task."""
    monolingual: dict[str, str] = field(default_factory=dict)
    """The checksum of each file of --monolingual, by its name."""
    translations: list[str] = field(default_factory=list)
    """The key of each text's translations."""
    corpus: str = ""
    """A hash of all that the files depend on."""

    @staticmethod
    def of(
        data: DataConfig, corpora: Sequence[SourceCorpus], teachers: Mapping[str, str]
    ) -> "Origin":
        """Describe the corpus that a command asks for."""
        translations, splits = list[str](), list[object]()
        for corpus in corpora:
            for name, texts in corpus.shards.items():
                keys = [_translations_key(teachers, text, corpus) for text in texts]
                translations += keys
                splits.append((corpus.name, name, keys))
            for name, pairs in corpus.valid.items():
                splits.append((corpus.name, name, pairs.checksums, corpus.both_ways))
        checksums = {text.name: text.checksum for text in corpora[0].texts}
        monolingual = {name: checksums[name] for name in data.monolingual or ()}
        flags = teacher_flags(data)
        return Origin(flags, dict(teachers), monolingual, translations, fingerprint(splits))

    def key(self, text: SourceText, corpus: SourceCorpus) -> str:
        """Return the key of a text's translations."""
        return _translations_key(self.teachers, text, corpus)


def _translations_key(teachers: Mapping[str, str], text: SourceText, corpus: SourceCorpus) -> str:
    return fingerprint(teachers[corpus.task], corpus.direction, text.checksum)


def teacher_flags(data: DataConfig) -> str:
    return fingerprint(data.teacher, data.teacher_beam, data.teacher_quantize)


class RunFolder:
    """The distilled text of the run in one folder."""

    def __init__(self, folder: Path) -> None:
        self.corpus = folder.absolute() / CORPUS
        self._translations = folder / _TRANSLATIONS

    def stored_origin(self) -> Origin:
        """Return what the folder's corpus was made from, which is empty if there is none."""
        with suppress(OSError, ValueError, TypeError, LookupError):
            return Origin(**json.loads((self.corpus / ORIGIN).read_bytes())["origin"])
        return Origin()

    def holds(self, origin: Origin, corpora: Sequence[SourceCorpus]) -> bool:
        """Tell whether this corpus is here, whole. Refuse a folder with files of the user's."""
        try:
            files = check_replaceable_folder(self.corpus, _input_files(corpora))
        except UserError as error:
            cause = str(error).rpartition(" Name a")[0]
            raise UserError(
                f"{cause} --teacher writes its corpus there. Move that away, or choose another "
                "--save-dir. To train on such text as it is, give it as DATA without --teacher."
            ) from None
        with suppress(OSError, ValueError, LookupError):
            stored = json.loads((self.corpus / ORIGIN).read_bytes())
            is_whole = sorted([*stored["files"], ORIGIN]) == files
            return is_whole and stored["origin"] == asdict(origin)
        return False

    def translations(self, key: str) -> Translations:
        return Translations(self._translations, key)

    def write_corpus(self, origin: Origin, corpora: Sequence[SourceCorpus]) -> None:
        """Make the corpus from the finished translations, and remove those of other texts."""

        def read_targets(text: SourceText, corpus: SourceCorpus) -> Iterable[str | None]:
            text.check_unchanged()
            return self.translations(origin.key(text, corpus))

        with replace_folder(self.corpus, _input_files(corpora)) as work:
            left_out = write_corpus(corpora, read_targets, work)
            files = [str(path.relative_to(work)) for path in work.rglob("*") if path.is_file()]
            content = json.dumps({"origin": asdict(origin), "files": sorted(files)}, indent=2)
            (work / ORIGIN).write_text(content, encoding="utf-8")
        for path in self._translations.glob("*.jsonl"):
            if path.stem not in origin.translations:
                path.unlink()
        if left_out:
            log.info(f"pairs that the student does not learn: {describe_left_out(left_out)}")


def _input_files(corpora: Sequence[SourceCorpus]) -> list[Path]:
    training = [text.path for corpus in corpora for text in corpus.texts]
    return [*training, *(text.source for corpus in corpora for text in corpus.valid.values())]
