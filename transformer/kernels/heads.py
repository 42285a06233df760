"""The shape of an attention, as every kernel takes it. No MindSpore."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Heads:
    count: int
    size: int
    scaled: bool = True

    @property
    def scale(self) -> float:
        return float(self.size**-0.5) if self.scaled else 1.0

    @property
    def options(self) -> list[float]:
        """As the fused operators take them."""
        return [self.count, self.count, self.size, self.scale]
