"""Every relative link and anchor in the README and the docs leads somewhere."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
LINK = re.compile(r"""\]\(<?([^\s)>]+)|^\[[^\]^]+\]: +(\S+)|\b(?:href|src)="([^"]+)\"""", re.MULTILINE)


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = [re.sub(r"\]\(.*?\)", "", text) for text in re.findall(r"(?m)^#{1,6} +(.+?) *$", prose(page))]
    slugs = Counter(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def broken_links(page):
    for link in map("".join, LINK.findall(re.sub(r"`[^`\n]*`", "", prose(page)))):
        parts = urlsplit(link)
        if parts.scheme or parts.netloc:
            continue
        target = page.parent / unquote(parts.path) if parts.path else page
        has_anchor = parts.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchor and unquote(parts.fragment) not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# The `data.size`\n```sh\n# note\n```\n[a](#the-datasize) [b](a.md#note) ![c](c.png) `[d](d)`\n"
    )
    assert list(broken_links(page)) == ["a.md#note", "c.png"]
