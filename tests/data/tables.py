"""Pairs as the bytes of each kind of table, written by the libraries that users have."""

import csv
import io
import json
from xml.etree import ElementTree

import pyarrow
import pyarrow.parquet


def sheet(rows, **dialect):
    text = io.StringIO(newline="")
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue().encode()


def tsv(pairs):
    """As corpora are published: no header and no quoting."""
    return "".join("\t".join(pair) + "\n" for pair in pairs).encode()


def records(pairs, nested=False):
    pair_records = [{"en": english, "de": german} for german, english in pairs]
    return [{"id": i, **({"translation": r} if nested else r)} for i, r in enumerate(pair_records)]


def jsonl(pairs, nested=False, escaped=True):
    lines = (json.dumps(record, ensure_ascii=escaped) for record in records(pairs, nested))
    return "".join(f"{line}\n" for line in lines).encode()


def parquet(pairs, nested=False):
    return parquet_of(pyarrow.Table.from_pylist(records(pairs, nested)))


def parquet_of(table):
    file = io.BytesIO()
    pyarrow.parquet.write_table(table, file, row_group_size=7)
    return file.getvalue()


def tmx(pairs, tags=("de", "en"), encoding="utf-8"):
    root = ElementTree.Element("tmx", version="1.4")
    body = ElementTree.SubElement(root, "body")
    for pair in pairs:
        unit = ElementTree.SubElement(body, "tu")
        for tag, text in reversed(list(zip(tags, pair, strict=True))):
            variant = ElementTree.SubElement(unit, "tuv", {"xml:lang": tag})
            ElementTree.SubElement(variant, "note").text = "not a sentence"
            ElementTree.SubElement(variant, "seg").text = text
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding, xml_declaration=True)


WRITERS = {
    "tsv": tsv,
    "csv": lambda pairs: sheet([("DE", "EN"), *pairs], delimiter=";"),
    "jsonl": lambda pairs: jsonl(pairs, nested=True),
    "parquet": parquet,
    "tmx": tmx,
}
