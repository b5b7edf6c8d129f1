"""Numbers and names as reports and commands write them."""

import re
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context, Decimal


def whole(value: float) -> str:
    return f"{round(value):,}"


def counted(value: int, noun: str, plural: str = "") -> str:
    return f"1 {noun}" if value == 1 else f"{value:,} {plural or noun + 's'}"


def brief(value: float) -> str:
    """A count in at most five characters."""
    if value < 9_999.5:
        return whole(value)
    return f"{value / 1e3:.0f}k" if value < 999_500 else f"{value / 1e6:.3g}M"


def percent(share: float) -> str:
    """To one decimal, but 0% and 100% only when they are exact."""
    if share in (0, 1):
        return f"{share:.0%}"
    return f"{min(max(share, 0.001), 0.999):.1%}"


def auroc(area: float) -> str:
    return f"{area if area == 1 else min(area, 0.999):.3f}"


def score(value: float) -> str:
    return whole(value) if value >= 99.95 else f"{value:#.3g}"


def at_most(bound: float, digits: int = 3) -> str:
    """An upper bound, rounded up so that it still is one."""
    rounded = Context(prec=digits, rounding=ROUND_CEILING).normalize(Decimal(str(bound)))
    return f"{rounded:,f}"


def decimal(value: float) -> str:
    """Without an exponent, as in 0.00001."""
    return f"{Decimal(f'{value:.12g}').normalize():f}"


def size(total_bytes: int) -> str:
    return f"{total_bytes / 1e6:,.1f} MB" if total_bytes >= 1e6 else f"{total_bytes / 1e3:.1f} kB"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, whole = divmod(round(seconds), 60)
    return f"{minutes} min {whole} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def shorten(name: str, longest: int) -> str:
    """Cut out the middle, as long names often differ only at their ends."""
    if len(name) <= longest:
        return name
    tail = longest // 3
    return f"{name[: longest - tail - 1]}…{name[-tail:]}"


def listing(names: Sequence[str], most: int = 10) -> str:
    """Names for a sentence, cut short where there are many."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


def unit_noun(unit: str) -> str:
    return {"group": "person", "auto": "person or image"}.get(unit, unit)


def unit_plural(unit: str) -> str:
    """What a site's counts are of."""
    return {"group": "people", "auto": "people or images"}.get(unit, "images")


def protected(unit: str) -> str:
    """Whom a guarantee is for. Under `auto`, only a site knows whether its data names anyone."""
    if unit == "auto":
        return "each person that a site's data names, and otherwise each image file"
    return f"each {unit_noun(unit)}"


def measure_name(measure: str) -> str:
    return measure.replace("_", " ")


def scored_images(images: int, people: int | None, kind: str = "") -> str:
    """Such as "90 test images of 18 people"."""
    whose = f" of {counted(people, 'person', 'people')}" if people else ""
    return counted(images, f"{kind} image".lstrip()) + whose


def setting(value: object) -> str:
    """As it would be typed after KEY=."""
    if value is None:
        return "null"
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(setting, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def csv_text(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-][\d.]*", text)
    return f"'{text}" if is_formula else text
