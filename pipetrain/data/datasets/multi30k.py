"""Multi30k's German and English captions (Elliott, Frank, Sima'an and Specia, 2016)."""

from pathlib import Path

from pipetrain.data.datasets.download import download, extract_files
from pipetrain.data.text import checksum
from pipetrain.errors import UserError

_COMMIT = "c9be912dc05a3ebf9ae5bb5f7f58c1791cda43ab"
URL = f"https://raw.githubusercontent.com/multi30k/dataset/{_COMMIT}/data/task1/raw"
CHECKSUMS = {
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
    "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
}
_REMEDY = (
    "On a machine with a network, clone https://github.com/multi30k/dataset, copy its\n"
    "  data/task1/raw folder here, and run this command again with --from FOLDER."
)


def fetch(copy: Path | None, folder: Path) -> dict[str, Path]:
    """Put the text in `folder`, and return each split's prefix."""
    if copy:
        extract_files(copy, CHECKSUMS, folder, _REMEDY)
    for name, expected in CHECKSUMS.items():
        if not copy:
            download(f"{URL}/{name}", folder / name, _REMEDY)
        if (actual := checksum(folder / name)) != expected:
            raise UserError(
                f"{name} from {copy or URL} has the SHA-256 checksum {actual}, "
                f"expected {expected}.\n  {_REMEDY}"
            )
    return {"train": folder / "train", "valid": folder / "val", "test": folder / "test_2016_flickr"}
