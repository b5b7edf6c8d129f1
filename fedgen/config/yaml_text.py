"""YAML as people save it. Values stay text, and each setting's own type decides what they mean.

So `1e-5` is a number where a number is wanted, and a class called `no` or `010` keeps its name.
"""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from fedgen.config.text import decode_text
from fedgen.errors import FedgenError

_LARGEST_FILE = 2**22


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


def parse_yaml(text: str, origin: str) -> Any:
    indented = re.sub(r"(?m)^[ \t\xa0]+", lambda run: run[0].replace("\xa0", " ").expandtabs(4), text)
    try:
        documents = [document for document in yaml.load_all(indented, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise FedgenError(f"{origin} is not valid YAML{line} ({error.problem}); correct it there.") from error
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
    return parse_yaml(decode_text(raw, str(path)), str(path))
