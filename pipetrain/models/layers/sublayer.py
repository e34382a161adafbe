"""A module that costs the host less than torch's own."""

from torch import nn


class Sublayer(nn.Module):
    """A part of a block. A chunk calls hundreds of these, so they run no hooks. Blocks do."""

    def __init_subclass__(cls) -> None:
        cls.__call__ = cls.forward  # type: ignore[method-assign]


def keep_at_hand(owner: nn.Module) -> None:
    """Lets Python find its sublayers at once. torch would look for each after a failed search."""
    vars(owner).update(owner.named_children())
