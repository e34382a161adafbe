"""The models that a model comes from, with their licences. No field can hold a path."""

import re
from dataclasses import asdict, dataclass
from typing import Any, Self

_FORMS = {
    "name": re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII),
    "license": re.compile(r"(?!unknown$)\w[\w.+-]{0,99}", re.ASCII | re.IGNORECASE),
    "license_name": re.compile(r"\w[\w .,()+-]{0,99}", re.ASCII),
    "license_link": re.compile(r"https?://[\w.-]+(/[\w./%?=&#+~:-]{0,400})?", re.ASCII),
}


@dataclass(frozen=True)
class Ancestor:
    """A base model or a teacher. A field that is not known is empty."""

    name: str = ""
    """OWNER/NAME on the hub."""
    is_indirect: bool = False
    """The model was not `name` itself, but derives from it."""
    license: str = ""
    license_name: str = ""
    license_link: str = ""

    @property
    def license_fields(self) -> dict[str, str]:
        """Return the known fields of the licence, as a card's front matter has them."""
        return {key: value for key, value in vars(self).items() if "license" in key and value}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Take the fields that have their proper form. A card may have anything in them."""
        texts: dict[str, Any] = {
            key: value
            for key, form in _FORMS.items()
            if isinstance(value := fields.get(key), str) and form.fullmatch(value)
        }
        return cls(is_indirect=fields.get("is_indirect") is True, **texts)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value}


@dataclass(frozen=True)
class Lineage:
    """The models whose weights a model started from, and those whose translations it learned."""

    bases: tuple[Ancestor, ...] = ()
    teachers: tuple[Ancestor, ...] = ()

    def __or__(self, other: "Lineage") -> "Lineage":
        """Return the ancestors of both, each once."""
        return Lineage(
            tuple(dict.fromkeys(self.bases + other.bases)),
            tuple(dict.fromkeys(self.teachers + other.teachers)),
        )

    @classmethod
    def from_dict(cls, stored: Any) -> Self:
        """Read what `to_dict` gave, and leave out whatever has another form."""

        def ancestors(role: str) -> tuple[Ancestor, ...]:
            entries = stored.get(role) if isinstance(stored, dict) else None
            if not isinstance(entries, list):
                return ()
            return tuple(Ancestor.from_dict(entry) for entry in entries if isinstance(entry, dict))

        return cls(ancestors("bases"), ancestors("teachers"))

    def to_dict(self) -> dict[str, Any]:
        return {
            role: [ancestor.to_dict() for ancestor in ancestors]
            for role, ancestors in vars(self).items()
            if ancestors
        }
