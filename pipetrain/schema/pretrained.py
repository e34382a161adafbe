"""What the key `model.pretrained` holds: all of a Hugging Face model that no other key says."""

import json
from dataclasses import asdict, dataclass, field, fields
from functools import cache

from pipetrain.errors import UserError

TYPES = ("t5", "mt5", "bart", "mbart", "marian", "m2m_100")


@dataclass(frozen=True)
class Pretrained:
    type: str
    tied_inputs: bool = False
    """The two embeddings are one weight, even if the output is another."""
    positions: int = 0
    """The most that it can tell apart; 0 for any number."""

    # T5's alone.
    head_width: int = 0
    gated: bool = False
    norm_eps: float = 1e-5
    buckets: int = 0
    max_distance: int = 0
    scaled_output: bool = False

    # The rules of its search that no flag sets.
    early_stopping: str = "false"
    forces_end: bool = False
    banned: list[int] = field(default_factory=list)
    renormalizes: bool = False

    def to_json(self) -> str:
        usual = asdict(Pretrained(""))
        return json.dumps(
            {key: value for key, value in asdict(self).items() if value != usual[key]}
        )

    @staticmethod
    @cache
    def parse(text: str) -> "Pretrained":
        try:
            found, usual = Pretrained(**json.loads(text)), Pretrained("")
            kinds = [(type(getattr(p, f.name)) for p in (found, usual)) for f in fields(found)]
            if found.type in TYPES and all(own is other for own, other in kinds):
                return found
        except (ValueError, TypeError, RecursionError):
            pass
        raise UserError(
            f"model.pretrained is {text}, which pipetrain did not write. Leave the key out: "
            "--finetune-from-model sets it."
        )
