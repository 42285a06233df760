"""The shape of an attention, as every kernel takes it. No MindSpore."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionHeads:
    count: int
    size: int
    scaled: bool = True
    group: int = 1  # neighbouring heads that share one head of keys and values

    @property
    def kv_count(self) -> int:
        return self.count // self.group

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        return self.count * self.size, self.kv_count * self.size, self.kv_count * self.size

    @property
    def scale(self) -> float:
        return float(self.size**-0.5) if self.scaled else 1.0

    @property
    def options(self) -> list[float]:
        """As the fused operators take them."""
        return [self.count, self.kv_count, self.size, self.scale]
