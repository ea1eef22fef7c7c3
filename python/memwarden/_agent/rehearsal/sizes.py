"""How the sizes of a call's results follow from those of its arguments, as far as its real runs show."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter

Numbers = tuple[int, ...]
# Any two points lie on a line, so it takes three to show that a size is linear.
MIN_DISTINCT = 3


def _columns(rows: Sequence[Numbers]) -> tuple[dict[Numbers, int], list[int]]:
    """The first place of each distinct column, and that place for every column."""
    firsts: dict[Numbers, int] = {}
    return firsts, [firsts.setdefault(column, at) for at, column in enumerate(zip(*rows, strict=True))]


def _is_line(xs: Numbers, ys: Numbers) -> bool:
    low, high = xs.index(min(xs)), xs.index(max(xs))
    run, rise = xs[high] - xs[low], ys[high] - ys[low]
    return all((y - ys[low]) * run == (x - xs[low]) * rise for x, y in zip(xs, ys, strict=True))


class Rule:
    """Each number of the result is constant, or linear in one number of the arguments."""

    def __init__(self, arguments: Sequence[Numbers], results: Sequence[Numbers]) -> None:
        inputs, same_inputs = _columns(arguments)
        outputs, self._same_outputs = _columns(results)
        self._pick_inputs = itemgetter(*same_inputs, 0) if same_inputs else None
        self._fixed = [(at, xs[0]) for xs, at in inputs.items() if len(set(xs)) == 1]
        varied = [(at, xs) for xs, at in inputs.items() if len(set(xs)) >= MIN_DISTINCT]
        self._has_enough = bool(varied) and len(varied) + len(self._fixed) == len(inputs)
        self._constants = {at: ys[0] for ys, at in outputs.items() if len(set(ys)) == 1}
        # For each other result, every line that fits it: the argument's place, and two points.
        self._lines = {
            at: [
                (by, *min(zip(xs, ys, strict=True)), *max(zip(xs, ys, strict=True)))
                for by, xs in varied
                if _is_line(xs, ys)
            ]
            for ys, at in outputs.items()
            if at not in self._constants
        }

    def predict(self, numbers: Numbers) -> Numbers | None:
        """None unless the arguments differ only as the real runs' did, and all lines that fit agree."""
        if not (self._has_enough and self._pick_inputs) or self._pick_inputs(numbers)[:-1] != numbers:
            return None
        if any(numbers[at] != value for at, value in self._fixed):
            return None
        found = dict(self._constants)
        for at, lines in self._lines.items():
            answers = {divmod((numbers[by] - x0) * (y1 - y0) + y0 * (x1 - x0), x1 - x0) for by, x0, y0, x1, y1 in lines}
            whole, remainder = answers.pop() if len(answers) == 1 else (-1, 0)
            if remainder or whole < 0:
                return None
            found[at] = whole
        return tuple(map(found.__getitem__, self._same_outputs))
