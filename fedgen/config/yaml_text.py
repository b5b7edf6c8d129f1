"""YAML as people save it. Values stay text, and each setting's own type decides what they mean.

So `1e-5` is a number where a number is wanted, and a class called `no` or `010` keeps its name.
"""

import copy
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import yaml

from fedgen.config.text import decode_text
from fedgen.errors import FedgenError

_LARGEST_FILE = 2**22
_CURLY = re.compile(r"[\u201c\u201e].*[\u201c\u201d]$|\u2018.*\u2019$")
# Quoted text and comments are matched first, so that the repairs leave them alone.
_SLIPS = re.compile(
    r'(?<=: )"(?P<path>[A-Za-z]:\\(?!\\)[^"\n]*)"'
    r"""|(?<![^\s\[,])(?:"(?:[^"\\]|\\.)*"|'(?:[^']|'')*'|#[^\n]*)"""
    r"|(?P<gap>\t|(?<=[:,-])\xa0+|\xa0+(?=[#:]|$))",
    re.DOTALL | re.MULTILINE,
)


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [rule for rule in rules if rule[0].endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"'{key.value}' is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Escapes the text that would be taken for a slip when it is read back."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = '"' if _CURLY.match(text) or re.search(r"""[\xa0\n"']""", text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
_Loader.add_implicit_resolver("!curly", _CURLY, list("\u201c\u201e\u2018"))
_Loader.add_constructor("!curly", lambda _, node: node.value[1:-1])


def _repaired(text: str) -> str:
    """Tabs and no-break spaces as spaces, and a Windows path in double quotes as it was typed."""
    tab = min(map(len, re.findall(r"(?m)^ +(?=[^\s#])", text)), default=2)
    text = re.sub(r"(?m)^[ \t\xa0]+", lambda run: run[0].replace("\xa0", " ").expandtabs(tab), text)

    def repair(slip: re.Match[str]) -> str:
        if slip["path"]:
            return slip[0].replace("\\", "\\\\")
        return " " if slip["gap"] else slip[0]

    return _SLIPS.sub(repair, text)


def dump_yaml(tree: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=_LARGEST_FILE)


@lru_cache(maxsize=16)
def _documents(text: str) -> list[Any]:
    """A command reads its run's settings about ten times, and parsing is nearly all of that."""
    return [document for document in yaml.load_all(_repaired(text), _Loader) if document is not None]


def parse_yaml(text: str, origin: str) -> Any:
    try:
        documents = copy.deepcopy(_documents(text))
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = "correct it there, and put paths and patterns in single quotes"
        raise FedgenError(f"{origin} is not valid YAML{line} ({error.problem}); {remedy}.") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise FedgenError(f"{origin} is not YAML text; give settings such as 'seed: 1'.") from error
    if len(documents) > 1:
        raise FedgenError(f"{origin} holds {len(documents)} YAML documents; keep one.")
    return documents[0] if documents else None


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise FedgenError(
            f"Cannot read the settings file {path} ({error.strerror}); check the path, "
            "or write a single setting as KEY=VALUE."
        ) from error
    if len(raw) > _LARGEST_FILE:
        raise FedgenError(f"{path} is too large for a settings file; name data with data.source={path}.")
    text = decode_text(raw, str(path))
    if not text.strip():
        raise FedgenError(f"{path} is empty; write settings in it, or leave it out to use the defaults.")
    return parse_yaml(text, str(path))
