"""What column headings and cells mean. Parquet files use the same words."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal

from fedgen.data.listing import Split
from fedgen.formatting import listing

ONE_CLASS = "multi-label data is not supported, so give each image one class"

SPLITS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validate": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}

# Headings are matched in the form that `heading` gives them.
FILE = re.compile(
    r"((image|img|picture|photo|scan)(file)?|file|rel(ative)?|full)(s|name|path|id|index)?|path|fname"
    r"|datei(name)?|bild|pfad|fichier|chemin|archivo|imagen|ruta|arquivo|imagem|immagine|bestand(snaam)?"
)
IDENTIFIER = re.compile(r"id|name|id(code|image)|(sample|case|item)(id|name)?")
LABEL_RANKS = (
    re.compile(r"(label|class|classlabel)(s|es|name|id|idx|index|text)?\d*"),
    re.compile(
        r"((category|target|diagnosis|finding|species|tag)(s|name|id|labels?)?|y|dx|groundtruth"
        r"|klasse|kategorie|diagnose|classe|categorie|etiquette|diagnostic|clase|categoria|etiqueta)\d*"
    ),
)
SPLIT = re.compile(r"(data)?(split|set)|subset|partition|phase|usage")
NOT_LABEL = re.compile(
    r"(patient|subject|person|study|site|client|hospital|cent(er|re))?(id|no|nr|number)?|index|row|unnamed\d+"
    r"|notes?|comments?|remarks?|description|caption|date|time|width|height|size|age|url|mask(path|file)?"
)

_TYPOGRAPHY = str.maketrans("\u2018\u2019\u2013\u2014", "''--")
_WHOLE = re.compile(r"[+-]?\d{1,18}[.,](0|00|0{4,})|[+-]?\d(\.\d+)?[eE]\+\d\d", re.ASCII)
_NO_VALUE = re.compile(r"|NA|N/A|n/a|NaN|nan|<NA>|NULL|null|\\N|[-–—?]|#N/A|#NV|#[A-Z/0]+[!?]")


def fold(text: str) -> str:
    """One form for spellings that differ only in letter case or Unicode normal form."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()


def loose(text: str) -> str:
    """As `fold`, and also without a final full stop or a word processor's apostrophes and dashes."""
    return fold(text).translate(_TYPOGRAPHY).removesuffix(".")


def heading(text: str) -> str:
    """Letters and digits, without accents or a remark in brackets: `File name (PNG)` is `filename`."""
    bare = re.sub(r"(?<=\w)\s*[(\[].*[)\]]$", "", text)
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", bare).casefold()))


def matching(pattern: re.Pattern[str], headings: Sequence[str], among: Iterable[int]) -> list[int]:
    return [column for column in among if pattern.fullmatch(heading(headings[column]))]


def whole(cell: str) -> str:
    """Undo a spreadsheet's `1.0`. `1.000` may be a thousand, so it stays."""
    if _WHOLE.fullmatch(cell):
        number = Decimal(cell.replace(",", "."))
        if number == int(number):
            return str(int(number))
    return cell


def value(cell: str) -> str | None:
    """A label or a site; None for an empty cell and for what programs write in one."""
    return None if _NO_VALUE.fullmatch(cell) else whole(" ".join(cell.split()))


def several_labels(labels: Iterable[str]) -> str | None:
    """The first of these labels that is a list of labels."""
    distinct = dict.fromkeys(labels)
    known = {fold(label) for label in distinct}
    for label in distinct:
        parts = set(re.split(r"\s*[,;]\s*", fold(label)))
        spaced = set(fold(label).split())
        if (
            re.search(r"\S\s*\|\s*\S|^[\[{].*,.*[\]}]$", label)
            or (len(parts) > 1 and (parts <= known or (re.search(r";|,[^\s\d]", label) and parts & known)))
            or (len(spaced) > 1 and spaced <= known)
        ):
            return label
    return None


def brief(names: Sequence[str]) -> str:
    return listing([name[:60] for name in names], 8)
