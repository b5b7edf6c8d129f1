"""What column headings and cells mean."""

import re
from collections.abc import Collection

from fedgen.data.names import PERSON, identity, whole

# Headings are matched in the form that `names.heading` gives them.
FILE = re.compile(
    r"((image|img|picture|photo|scan)(file)?|file|rel(ative)?|full)(s|name|path|id|index)?|path|fname"
    r"|datei(name)?|bild|pfad|fichier|chemin|archivo|imagen|ruta|arquivo|imagem|immagine|bestand(snaam)?"
)
IDENTIFIER = re.compile(r"id|name|id(code|image)|(sample|case|item)(id|name)?")
LABEL = re.compile(r"(label|class|classlabel)(s|es|name|id|idx|index|text)?\d*")
LIKELY_LABEL = re.compile(
    r"((category|target|diagnosis|finding|species|tag)(s|name|id|labels?)?|y|dx|groundtruth|choice"
    r"|klasse|kategorie|diagnose|classe|categorie|etiquette|diagnostic|clase|categoria|etiqueta)\d*"
)
SPLIT = re.compile(r"(data)?(split|set)|subset|partition|phase|usage")
NOT_LABEL = re.compile(
    r"(patient|subject|person|study|site|client|hospital|cent(er|re))?(id|no|nr|number)?|index|row|unnamed\d+"
    r"|notes?|comments?|remarks?|description|caption|date|time|width|height|size|age|url|mask(path|file)?"
    r"|annotat(or|ionid)|(created|updated)at|leadtime"
    rf"|indexlevel\d+|[xy](min|max)|{PERSON.pattern}"
)
KNOWN = re.compile("|".join(kind.pattern for kind in (FILE, IDENTIFIER, SPLIT, LABEL, LIKELY_LABEL)))
REMARK = re.compile(
    r"(?i)#\D*|[-=_:+|` ]{3,}|\(?\d+ rows?( affected)?\)?"
    r"|((grand |sub-?)?totals?|sum|count|summe|gesamt|somme|suma|totale|totaal)([ :].*)?"
)
GARBLED = re.compile("[ÂÃ][^ -~À-ÿ]|â€")  # UTF-8, read as Windows-1252
FLAGS = {"0": False, "false": False, "1": True, "true": True}
_ANSWERS = FLAGS | dict.fromkeys(["", "no", "n", "f", "falsch", "faux", "falso"], False)
_ANSWERS |= dict.fromkeys(["x", "yes", "y", "t", "wahr", "vrai", "verdadero"], True)
_NO_VALUE = re.compile(r"|NA|N/A|n/a|NaN|nan|<NA>|NULL|null|\\N|[-–—?]|#N/A|#NV|#[A-Z/0]+[!?]")


def value(cell: str) -> str:
    """A label, a site or a person; empty for what programs write in an empty cell."""
    return "" if _NO_VALUE.fullmatch(cell) else whole(" ".join(cell.split()))


def answer(cell: str) -> bool | None:
    return _ANSWERS.get(value(cell).lower())


def is_several(label: str, known: Collection[str]) -> bool:
    """Whether a label is a list of labels. `known` has the identities of the single ones."""
    parts = set(re.split(r"\s*[,;]\s*", identity(label)))
    spaced = set(identity(label).split())
    enough = all if not re.search(r";|,[^\s\d]", label) else any
    is_list = re.search(r"\S\s*\|\s*\S|^[\[{].*,.*[\]}]$", label)
    are_known = len(parts) > 1 and enough(part in known for part in parts)
    return bool(is_list) or are_known or (len(spaced) > 1 and all(part in known for part in spaced))
