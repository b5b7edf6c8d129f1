import re

from docs.settings_page import PAGE, page
from fedgen.config.loading import _KEYS


def test_the_page_is_current_and_has_every_setting():
    text = PAGE.read_text(encoding="utf-8")
    assert text == page(), "run `make docs`"
    assert set(re.findall(r"(?m)^\|`([a-z_.]+)`\|", text)) == {*_KEYS, "options"}
