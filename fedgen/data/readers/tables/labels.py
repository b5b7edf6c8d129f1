"""Each row's label, split, site and person. Every kind of table takes this path."""

from collections.abc import Collection, Sequence
from itertools import compress

from fedgen.data.faults import Unreadable
from fedgen.data.listing import Request, Split
from fedgen.data.names import identity, loose, person
from fedgen.data.readers.layout import split_named, splits_among
from fedgen.data.readers.records import Record
from fedgen.data.readers.tables import columns, words
from fedgen.data.readers.tables.cells import Line
from fedgen.data.readers.tables.table import Table


def labelled(
    table: Table, file: int, records: list[Record], request: Request, known: Collection[str] = ()
) -> list[Record]:
    """The `records`, one for each line, with what the columns besides `file` say."""
    settings = request.settings
    faults, facts = dict[int, str](), dict[str, int | None]()
    if request.need_labels and records:
        label, site = (columns.stated(table, settings, key) for key in ("label_column", "site_column"))
        who = columns.people_of(table, settings, file, request.need_people) if settings.has_people else None
        split = columns.split_column(table, table.besides(file, label, site, who))
        flags = columns.split_flags(table, table.besides(file, label, site, who)) if split is None else {}
        known = known or ([] if request.for_training else list(map(identity, settings.classes or ())))
        free = table.besides(file, split, site, who, *flags)
        is_one_hot = settings.label_column == columns.ONE_HOT
        chosen = columns.label_columns(table, free, known, is_one_hot) if label is None else [label]
        facts = {"split": split, "site": site}
        facts["person"] = columns.people_of(table, settings, file, request.need_people, split, site, *chosen)
        for record, line in zip(records, table.lines if flags else (), strict=False):
            record.split = _flagged(table, line, flags, record.split)
        table.declared = table.classes.get(table.headings[chosen[0]])
        faults = _label(table, chosen, records, settings.classes or table.declared, request.at_site)
    elif request.finds_people and records:
        facts = {"person": columns.people_of(table, settings, file, settings.has_people)}
    for key, column in facts.items():
        for at, value in enumerate([] if column is None else _facts(table, column, key)):
            setattr(records[at], key, value)
    # An image that is read twice would have half the stated privacy.
    first: dict[object, int] = {}
    for at, one in enumerate(records):
        if (earliest := first.setdefault(one.file.path or one.file.name if one.file else at, at)) != at:
            other = records[earliest]
            line = table.lines[at]
            there = table.lines[earliest].number
            if len({(person(row.person or ""), row.site, row.split) for row in (one, other)}) > 1:
                cause = f"gives {one.name!r} another person, site or split than {table.unit} {there}"
                raise table.error(line, f"{cause}; keep one of the two")
            if identity(one.label or "") != identity(other.label or ""):
                faults[earliest] = f"has the label {other.label!r}, and {one.label!r} further down"
    # Published data sets often withhold all the labels of their test split.
    withheld = {"val", "test"} - {one.split for one in records if one.label}
    faults = {at: faults[at] for at in first.values() if at in faults and records[at].split not in withheld}
    for at, cause in faults.items():
        problem = Unreadable(cause, f"give each image one class (rows with none or several: {len(faults):,})")
        request.reject(records[at].name, f"{table.origin}, {table.unit} {table.lines[at].number},", problem)
    return [records[at] for at in first.values() if at not in faults]


def _label(
    table: Table, chosen: list[int], records: list[Record], listed: Sequence[str] | None, at_site: bool
) -> dict[int, str]:
    """Label the `records`, and return the faults of those that have no label or several."""
    labels = table.values(column := chosen[0])
    names = table.names(chosen)
    faults = {}
    if len(chosen) > 1:
        rows = zip(*map(table.values, chosen), strict=True)
        labels = ["|".join(compress(names, (words.FLAGS.get(one.lower()) for one in row))) for row in rows]
    # With a class list, and at a site, whether a row is left out depends on no other row.
    found = dict.fromkeys(() if at_site else filter(None, labels))
    spellings = dict[str, str]()
    known = set(map(identity, listed or found))
    doubtful = [one for one in found if not (listed and identity(one) in known)]
    several = {one for one in doubtful if words.is_several(one, known)}
    for label in doubtful:
        twin = spellings.setdefault(loose(label), label)
        if (garbled := words.GARBLED.search(label)) or identity(twin) != identity(label):
            fault = "garbled; save the file as UTF-8" if garbled else f"beside {twin!r}; spell them alike"
            raise table.error(table.lines[labels.index(label)], f"has the label {label!r} {fault}")
    spills = table.header and table.headings[column + 1 : column + 2] == [""]
    for at, (line, label) in enumerate(zip(table.lines, labels, strict=True)):
        records[at].label = label
        if not label or label in several:
            faults[at] = f"has the labels {label[:60]!r}" if label else "has no label"
        elif spills and identity(line.cell(column + 1)) in known:
            faults[at] = f"has the second label {line.cell(column + 1)!r}"
    return faults


def _flagged(table: Table, line: Line, flags: dict[int, Split], by_path: Split | None) -> Split | None:
    answers = [words.answer(line.cell(column)) for column in flags]
    if None in answers or answers.count(True) > 1:
        raise table.error(
            line, f"has no one split in {table.describe(flags)}; write true or false, or rename it"
        )
    return next(compress(flags.values(), answers), "test" if "train" in flags.values() else by_path)


def _facts(table: Table, column: int, key: str) -> Sequence[str | None]:
    """Each line's split, site or person. A site keeps its first spelling."""
    values = table.values(column)
    spellings = dict[str, str]()
    meanings = {one: spellings.setdefault(loose(one), one) for one in dict.fromkeys(values)}
    splits = splits_among(meanings) if key == "split" else {}
    found = [splits.get(one, split_named(one)) if key == "split" else meanings[one] for one in values]
    for line in (line for line, one in zip(table.lines, found, strict=True) if not one and key != "person"):
        cause = f"the split {line.cell(column)!r}; write train, val or test" if key == "split" else ""
        where = f"in the column {table.describe([column])}"
        raise table.error(line, f"has {cause or 'no site; give one'} {where}")
    return found
