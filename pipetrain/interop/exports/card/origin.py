"""What a card says of the base model, the teachers and their licences."""

from typing import Any

from pipetrain.interop.exports.card.facts import ExportFacts
from pipetrain.interop.exports.card.markdown import bullets, section
from pipetrain.interop.huggingface.card import HUB_URL, LINEAGE_KEY
from pipetrain.schema.lineage import Ancestor, Lineage


def origin_fields(lineage: Lineage) -> dict[str, Any]:
    """Return the front matter's licence and base. A teacher's licence is not the student's."""
    names = list(dict.fromkeys(base.name for base in lineage.bases if base.name))
    fields: dict[str, Any] = _common_license(lineage)
    if names:
        fields["base_model"] = names if names[1:] else names[0]
    if noted := lineage.to_dict():
        fields[LINEAGE_KEY] = noted
    return fields


def origin_section(facts: ExportFacts) -> str:
    lineage = facts.lineage
    lines = [f"Base model: {_describe(base)}" for base in lineage.bases]
    if not lines:
        lines = ["Base model: none is recorded."]
    lines += [f"Teacher, whose translations it learned: {_describe(t)}" for t in lineage.teachers]
    if _common_license(lineage):
        terms = "The licence in this card's metadata is the base model's. It adds none of its own."
    else:
        terms = "This card states no licence for the model itself."
    data = "The terms of the training data are not recorded." if facts.is_trained else ""
    return section("## Base model and licence", bullets(lines), f"{terms} {data}".strip())


def _common_license(lineage: Lineage) -> dict[str, str]:
    """Return the fields of the bases' licence, or none if it is unknown or they differ in it."""
    known = [base for base in lineage.bases if base.license_fields]
    if len({(base.license, base.license_name) for base in known}) != 1:
        return {}
    return known[0].license_fields


def _describe(ancestor: Ancestor) -> str:
    model = "a model whose name is unknown"
    if ancestor.name:
        model = f"[`{ancestor.name}`]({HUB_URL}/{ancestor.name})"
    if ancestor.is_indirect:
        model = f"a model that derives from {model}"
    names = [f"`{name}`" for name in (ancestor.license, ancestor.license_name) if name]
    if ancestor.license_link:
        names.append(f"<{ancestor.license_link}>")
    return f"{model}. Licence: {', '.join(names) or 'unknown'}."
