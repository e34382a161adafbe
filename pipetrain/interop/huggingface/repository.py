"""Finding and reading a model's files, in a folder or on the hub."""

import json
import re
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

from pipetrain.data.text import unreadable_error
from pipetrain.errors import UserError
from pipetrain.system.extras import import_extra
from pipetrain.system.home import expand_home

HUB = "hf://"
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")
ADAPTER_CONFIG = "adapter_config.json"
MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TEXT_FILES = (".json", ".txt", ".jinja")


def is_huggingface(name: str) -> bool:
    """Return whether the name is on the hub, or is a folder with a model's or adapter's config."""
    folder = expand_home(name)
    configs = ("config.json", ADAPTER_CONFIG)
    return name.startswith(HUB) or any((folder / file).is_file() for file in configs)


def open_repository(name: str) -> "Repository":
    """Return the files of a folder, or of hf://OWNER/NAME[@REVISION]."""
    if not name.startswith(HUB):
        return Repository(name)
    if not (match := HUB_NAME.fullmatch(name.removeprefix(HUB))):
        raise UserError(
            f"{name} names no model. Write {HUB}OWNER/NAME or {HUB}OWNER/NAME@REVISION."
        )
    return HubRepository(match[1], match[2])


class Repository:
    """Reads a model's files from a folder. Subclasses take them from elsewhere."""

    def __init__(self, name: str) -> None:
        self.name = name

    def find(self, file: str) -> Path | None:
        """Return the file's path, or None if the model has no such file."""
        path = expand_home(self.name) / file
        return path if path.is_file() else None

    def read(self, file: str) -> bytes | None:
        """Return a small file's bytes. Text comes as plain UTF-8, which transformers needs."""
        if not (path := self.find(file)):
            return None
        try:
            content = path.read_bytes()
            return content.decode("utf-8-sig").encode() if file.endswith(_TEXT_FILES) else content
        except OSError as error:
            raise unreadable_error(path, error) from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise UserError(
                f"{path}, line {line}, is not UTF-8: found byte 0x{error.object[error.start]:02x}. "
                "Save it as UTF-8, or copy or download it again."
            ) from None

    def read_json(self, file: str) -> dict[str, Any] | None:
        """Return a file's JSON object, or None if the model has no such file."""
        if (text := self.read(file)) is None:
            return None
        try:
            content = json.loads(text)
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise UserError(
                f"{file} of {self.name} is damaged; expected a JSON object. "
                "Copy or download it again."
            )
        return content


class Subfolder(Repository):
    """Reads the files in one folder of another repository."""

    def __init__(self, parent: Repository, folder: str) -> None:
        super().__init__(f"{parent.name}/{folder}")
        self._parent, self._folder = parent, folder

    def find(self, file: str) -> Path | None:
        return self._parent.find(f"{self._folder}/{file}")


class Overlay(Repository):
    """Wraps a repository, and makes `read` give other bytes for some files. None hides a file."""

    def __init__(
        self, under: Repository, files: Mapping[str, bytes | None], name: str | None = None
    ) -> None:
        super().__init__(name or under.name)
        self._under, self._files = under, files

    def find(self, file: str) -> Path | None:
        return self._under.find(file)

    def read(self, file: str) -> bytes | None:
        return self._files[file] if file in self._files else self._under.read(file)


class HubRepository(Repository):
    """Reads the files of one commit on the hub, each fetched into the hub's cache on first use."""

    def __init__(self, repo_id: str, revision: str | None = None) -> None:
        super().__init__(f"{HUB}{repo_id}@{revision}" if revision else HUB + repo_id)
        self.repo_id, self._revision = repo_id, revision
        self.commit: str | None = None
        """The commit's hash, which is known once a file has been found."""
        self._offline = False

    def find(self, file: str) -> Path | None:
        hub = import_extra("huggingface_hub", "huggingface")
        if self.commit and self._is_known_absent(file):
            return None
        try:
            path = hub.hf_hub_download(
                self.repo_id,
                file,
                revision=self.commit or self._revision,
                local_files_only=self._offline,
            )
        except Exception as error:  # The library passes on the errors of its HTTP client too.
            self._check_is_absent(file, error)
            return None
        self.commit = Path(path).parents[file.count("/")].name
        return Path(path)

    def _check_is_absent(self, file: str, error: Exception) -> None:
        """Raise unless the failed download means that the model has no such file."""
        errors = import_extra("huggingface_hub.errors", "huggingface")
        not_cached = isinstance(error, errors.LocalEntryNotFoundError)
        cause = (error.__cause__ or error) if not_cached else error
        response = getattr(cause, "response", None)
        no_model = isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if response is not None and response.status_code == HTTPStatus.NOT_FOUND and not no_model:
            return
        if not_cached and self._is_known_absent(file):
            return
        # `hf download` notes no absent files. A cache that has the weights counts as complete.
        if not_cached and response is None and self._has_cached_weights():
            self._offline = True
            return
        reason = str(cause).strip().partition("\n")[0]
        raise UserError(
            f"cannot fetch {file} of {self.name}: {reason}\n  Check the name and the network, and "
            "try again; a private or gated model needs `hf auth login`. A folder with the model's "
            "files works too."
        ) from None

    def _cached(self, file: str) -> object:
        """Return a path, None if the cache knows nothing, or the library's mark of a 404."""
        hub = import_extra("huggingface_hub", "huggingface")
        return hub.try_to_load_from_cache(
            self.repo_id, file, revision=self.commit or self._revision
        )

    def _is_known_absent(self, file: str) -> bool:
        """Return whether the cache has recorded that this commit lacks the file."""
        return not isinstance(self._cached(file), str | None)

    def _has_cached_weights(self) -> bool:
        files = [*MODEL_WEIGHTS, *ADAPTER_WEIGHTS, *(f"{f}.index.json" for f in MODEL_WEIGHTS)]
        return any(isinstance(self._cached(file), str) for file in files)
