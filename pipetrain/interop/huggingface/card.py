"""Reading a model's base and licence from its card: the front matter of its README.md."""

import logging
import re
from dataclasses import replace
from os.path import lexists
from typing import Any

import yaml

from pipetrain.errors import UserError
from pipetrain.interop.huggingface.adapter import find_base
from pipetrain.interop.huggingface.repository import ADAPTER_CONFIG, HubRepository, Repository
from pipetrain.schema.lineage import Ancestor, Lineage
from pipetrain.system.home import expand_home

log = logging.getLogger(__name__)

CARD = "README.md"
HUB_URL = "https://huggingface.co"
LINEAGE_KEY = "pipetrain_lineage"
"""The key under which an export's card has what the hub's own keys cannot hold."""

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---[ \t]*(\r?\n|$)", re.DOTALL)


def read_lineage(repository: Repository) -> Lineage:
    """Return the lineage of whatever is made from this model. A folder's own name is not in it."""
    repository.find("config.json")  # This pins the hub's commit.
    card = _front_matter(repository)
    noted, licenses = Lineage.from_dict(card.get(LINEAGE_KEY)), _licenses(card, repository)
    if isinstance(repository, HubRepository):
        own = tuple(replace(each, name=repository.repo_id) for each in licenses)
        return Lineage(own) | as_indirect(noted) | _adapted(repository, noted)
    earlier = as_indirect(noted) | _adapted(repository, noted)
    if earlier.bases:  # The card adds only a licence that its author has chosen since.
        known = [{}, *(base.license_fields for base in earlier.bases)]
        return (
            Lineage(tuple(each for each in licenses if each.license_fields not in known)) | earlier
        )
    names = _base_names(card, repository) or [""]
    own = tuple(replace(each, name=name) for name in names for each in licenses)
    return as_indirect(Lineage(own)) | earlier


def as_indirect(lineage: Lineage) -> Lineage:
    """Return a model's lineage as that of a model which is made from it."""
    bases = (replace(base, is_indirect=bool(base.name)) for base in lineage.bases)
    return replace(lineage, bases=tuple(bases))


def _adapted(repository: Repository, noted: Lineage) -> Lineage:
    """Return the lineage of an adapter's base, unless the adapter's card has noted it."""
    if noted.bases or (config := repository.read_json(ADAPTER_CONFIG)) is None:
        return Lineage()
    base = find_base(repository, config)
    return Lineage() if base.find(ADAPTER_CONFIG) else as_indirect(read_lineage(base))


def _front_matter(repository: Repository) -> dict[str, Any]:
    """Return the card's fields. A card that is missing or damaged has none, and stops nothing."""
    try:
        text = (repository.read(CARD) or b"").decode("utf-8-sig", errors="replace")
        match = _FRONT_MATTER.match(text)
        fields = yaml.safe_load(match[1]) if match else None
    except (UserError, yaml.YAMLError, ValueError, RecursionError):
        log.warning(f"cannot read the {CARD} of {repository.name}, so its licence is unknown")
        return {}
    return fields if isinstance(fields, dict) else {}


def _licenses(card: dict[str, Any], repository: Repository) -> list[Ancestor]:
    """Return a nameless ancestor for each licence of the card, or one without a licence."""
    link = card.get("license_link")
    if isinstance(repository, HubRepository) and re.fullmatch(r"\w[\w./-]*", str(link or "")):
        link = f"{HUB_URL}/{repository.repo_id}/blob/{repository.commit}/{link}"
    details = {"license_name": card.get("license_name"), "license_link": link}
    return [Ancestor.from_dict({"license": each, **details}) for each in _values(card, "license")]


def _base_names(card: dict[str, Any], folder: Repository) -> list[str]:
    """Return the hub's names in `base_model`. Some tools write a relative path there."""
    names = [Ancestor.from_dict({"name": name}).name for name in _values(card, "base_model")]
    path = expand_home(folder.name).absolute()
    places = [expand_home("."), path, *path.parents]
    return [name for name in names if name and not any(lexists(p / name) for p in places)]


def _values(card: dict[str, Any], key: str) -> list[Any]:
    """Return the values of a field that has one or a list. A missing field has None."""
    value = card.get(key)
    return value if isinstance(value, list) and value else [value]
