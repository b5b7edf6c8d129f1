"""A table in Markdown and in LaTeX. Whatever its text holds is shown, and never read as markup."""

import re
from collections.abc import Iterable

from fedgen.benchmarks.table import Table

# An underscore inside a word, and a bracket that no link follows, are plain text already.
_MARKDOWN = re.compile(r"[\\`*<>|&~$#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(:\[]|^[-+]")
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    # After the \\ that ends a row, a bare [ or * would be read as its argument.
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {sign: f"${sign}$" for sign in "<>|"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "–": "--"}
    | {"ε": r"$\varepsilon$", "α": r"$\alpha$", "δ": r"$\delta$", "σ": r"$\sigma$", "∞": r"$\infty$"}
    | {"±": r"$\pm$", "×": r"$\times$", "≤": r"$\le$", "≥": r"$\ge$", "−": "$-$", "é": r"\'e"}
    | {"†": r"$^\dagger$", "‡": r"$^\ddagger$", "§": r"\S{}"}
)


def one_line(text: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split())


def markdown(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    rule = f"|{'|'.join('---' if column.left else '--:' for column in table.columns)}|"
    lines = [
        f"# {_in_markdown(table.title)}",
        "",
        line(_in_markdown(one.header) for one in table.columns),
        rule,
    ]
    lines += [
        *map(line, table.marked(_in_markdown, "**%s**")),
        "",
        *(f"- {_in_markdown(note)}" for note in table.notes),
    ]
    return "\n".join(lines) + "\n"


def latex(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{_in_latex(table.title)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{''.join('l' if column.left else 'r' for column in table.columns)}}}",
        r"\toprule",
        line(_in_latex(column.header) for column in table.columns),
        r"\midrule",
        *map(line, table.marked(_in_latex, r"\textbf{%s}")),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\par\smallskip\raggedright\footnotesize",
        *(rf"{_in_latex(note)}\par" for note in table.notes),
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _in_markdown(text: str) -> str:
    return _MARKDOWN.sub(lambda found: f"\\{found[0]}", one_line(text))


def _in_latex(text: str) -> str:
    return one_line(text).translate(_LATEX)
