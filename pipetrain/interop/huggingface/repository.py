"""A model's files, in a folder or on the hub."""

import json
import re
from pathlib import Path
from typing import Any

from pipetrain.data.text import read_text
from pipetrain.errors import UserError
from pipetrain.extras import import_extra

HUB = "hf://"
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")


def is_huggingface(name: str) -> bool:
    return name.startswith(HUB) or (Path(name).expanduser() / "config.json").is_file()


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self._on_hub = HUB_NAME.fullmatch(name.removeprefix(HUB)) if name.startswith(HUB) else None
        if name.startswith(HUB) and not self._on_hub:
            raise UserError(
                f"{name} names no model. Write {HUB}OWNER/NAME or {HUB}OWNER/NAME@REVISION."
            )
        self._revision = self._on_hub and self._on_hub[2]

    def find(self, file: str) -> Path | None:
        """A file of the hub's is fetched into its cache when it is first asked for."""
        if not self._on_hub:
            path = Path(self.name).expanduser() / file
            return path if path.is_file() else None
        hub = import_extra("huggingface_hub", "huggingface")
        errors = import_extra("huggingface_hub.errors", "huggingface")
        try:
            path = Path(hub.hf_hub_download(self._on_hub[1], file, revision=self._revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            if file != "config.json":  # Without a network, the cache is all that there is.
                return None
            raise self._unreachable(error) from None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise self._unreachable(error) from None
        if file == "config.json":
            self._revision = path.parent.name  # The commit, so that all files are of one version.
        return path

    def read_json(self, file: str) -> dict[str, Any] | None:
        if not (path := self.find(file)):
            return None
        try:
            content = json.loads(read_text(path))
        except (json.JSONDecodeError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise UserError(
                f"{path} is damaged; expected a JSON object. Copy or download it again."
            )
        return content

    def _unreachable(self, error: Exception) -> UserError:
        reason = str(error).strip().partition("\n")[0]
        return UserError(
            f"cannot fetch {self.name}: {reason}\n  Check the name and the network; a private or "
            "gated model needs `hf auth login`. A folder with the model's files works too."
        )
