"""One number that a measure reports."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    style: str = ",.2f"  # a format specification
    spread: float | None = None  # printed after ±. The measure's docstring says of what kind it is.

    def __str__(self) -> str:
        text = format(self.value, self.style)
        return text if self.spread is None else f"{text} ± {self.spread:{self.style.lstrip('+')}}"

    @staticmethod
    def mean(figures: Sequence["Figure"]) -> "Figure":
        """The mean of one figure over several seeds."""
        return replace(figures[0], value=fmean(figure.value for figure in figures), spread=None)
