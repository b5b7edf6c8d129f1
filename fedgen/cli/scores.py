"""A classifier's scores as tables."""

from collections.abc import Mapping
from typing import Any

from fedgen.cli.output import say, table

_OVERALL = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "auroc": "AUROC"}
_BY_CLASS = {"sensitivity": "Sensitivity", "specificity": "Specificity", "auroc": "AUROC"}


def print_scores(scores: Mapping[str, Any]) -> None:
    say(f"{scores['images']:,} images, with 95% intervals\n")
    sizes = [one["images"] for one in scores["classes"] if one["images"]]
    lead = "balanced_accuracy" if max(sizes) > 2 * min(sizes) else "accuracy"
    table(("Score", "Value"), ((_OVERALL[key], _value(scores, key)) for key in {lead: ""} | _OVERALL))
    rows = (
        (one["name"], f"{one['images']:,}", *(_value(one, key) for key in _BY_CLASS))
        for one in scores["classes"]
    )
    table(("Class", "Images", *_BY_CLASS.values()), rows)
    say("Not private: these scores come from your images as they are, and no guarantee covers sharing them.")


def _value(scores: Mapping[str, Any], key: str) -> str:
    if scores[key] is None:
        return "–"
    low, high = scores["intervals"][key]
    return f"{scores[key]:.3f} ({low:.3f}–{high:.3f})"
