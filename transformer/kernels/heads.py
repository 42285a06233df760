"""The layout of the attention heads. This module does not import MindSpore."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class AttentionHeads:
    """The number and size of the heads, which every attention kernel needs to know."""

    count: int
    size: int
    scaled: bool = True  # True if scores are divided by the square root of `size`
    group: int = 1  # the number of adjacent query heads that share one key and value head

    def split(self, ranks: int) -> AttentionHeads:
        """Return the heads of one of `ranks` tensor parallel ranks."""
        return replace(self, count=self.count // ranks)

    @property
    def kv_count(self) -> int:
        """The number of key heads, which is also the number of value heads."""
        return self.count // self.group

    @property
    def widths(self) -> tuple[int, int, int]:
        """The total widths of the queries, the keys and the values."""
        return self.count * self.size, self.kv_count * self.size, self.kv_count * self.size

    @property
    def scale(self) -> float:
        return float(self.size**-0.5) if self.scaled else 1.0

    @property
    def options(self) -> list[float]:
        """The head layout as the list of numbers that the C++ operators take."""
        return [self.count, self.kv_count, self.size, self.scale]
