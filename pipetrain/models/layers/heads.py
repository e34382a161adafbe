"""From packed tokens to a padded matrix for each sentence and head, and back."""

import torch
from torch import Tensor

from pipetrain.models.pairs import Packed


class Heads:
    """Padding and transposing are one gather. Its indices and the masks serve all layers."""

    def __init__(self, layout: Packed, count: int) -> None:
        self.count, self.width = count, layout.width
        self._rows, self._slots = layout.rows, layout.slots
        self._mask, self._hidden = layout.mask, layout.hidden
        self._made: dict[tuple, Tensor] = {}

    @staticmethod
    def of(layout: Packed, count: int) -> "Heads":
        if count not in layout.derived:
            layout.derived[count] = Heads(layout, count)
        return layout.derived[count]

    def spread(self, packed: Tensor, parts: int) -> Tensor:
        """[N, parts * heads * d] to [parts, B * heads, T, d]. The padding must be masked."""
        if (index := self._made.get(key := ("spread", parts))) is None:
            within = self._arange(parts * self.count).view(parts, 1, -1, 1)
            index = within.add(self._rows.view(-1, 1, self.width), alpha=parts * self.count)
            index = self._made[key] = index.flatten()
        size = packed.shape[1] // (parts * self.count)
        return packed.reshape(-1, size).index_select(0, index).view(parts, -1, self.width, size)

    def pack(self, spread: Tensor, parts: int) -> Tensor:
        """The way back, without the padding."""
        if (index := self._made.get(key := ("pack", parts))) is None:
            places = self._arange(parts * self.count * len(self._rows))
            places = places.view(parts, -1, self.count, self.width).permute(1, 3, 0, 2)
            index = self._made[key] = places.flatten(0, 1)[self._slots].flatten()
        size = spread.shape[-1]
        return spread.reshape(-1, size).index_select(0, index).view(-1, parts * self.count * size)

    def spread_gradient(self, packed: Tensor) -> Tensor:
        """[N, heads * d] to [B * heads, T, d], with zeros in the padding."""
        spread = self.spread(packed, 1)[0]
        if self._mask is None:
            return spread
        if (real := self._made.get(key := ("real", packed.dtype))) is None:
            real = self._mask.mT.expand(-1, self.count, -1, -1).flatten(0, 1)
            real = self._made[key] = real.to(packed.dtype)
        return spread.mul_(real)

    def blind(self, causal: bool, dtype: torch.dtype) -> Tensor | None:
        """[B or 1, 1, T or 1, T] to add to the scores: -inf for each key that may not be seen."""
        if not causal and self._mask is None:
            return None
        if (added := self._made.get(key := ("blind", causal, dtype))) is None:
            seen = self._mask
            if causal:  # Padding comes last, so this already hides it from every real token.
                places = self._arange(self.width)
                seen = places <= places.view(1, 1, -1, 1)
                if self._hidden is not None:
                    seen = seen & ~self._hidden[self._rows].view(-1, 1, 1, self.width)
            assert seen is not None
            added = self._made[key] = torch.where(seen, 0, -torch.inf).to(dtype)
        return added

    def distances(self) -> Tensor:
        """[1, 1, T, T]: each key's position less its query's."""
        places = self._arange(self.width)
        return places - places.view(1, 1, -1, 1)

    def _arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self._rows.device)
