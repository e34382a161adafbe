"""Finding, reading and writing config files. Hydra composes their defaults lists."""

import dataclasses
import os
import re
import warnings
from pathlib import Path
from typing import Any

import yaml

from pipetrain.data.text import read_text
from pipetrain.errors import UserError, did_you_mean
from pipetrain.schema import Config, flatten, nest
from pipetrain.schema.upgrading import upgrade_settings

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the configs inside the package, a checkout beside it.
PACKAGED_DIR = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)


class _Loader(yaml.SafeLoader):
    """Leaves every scalar but null as text, and refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for name, _ in node.value:
            if isinstance(name, yaml.ScalarNode):
                if name.value in seen:
                    problem = f"{name.value} is set twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=name.start_mark)
                seen.add(name.value)
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


class _Dumper(yaml.SafeDumper):
    """Writes lists on one line, and text so that neither YAML nor OmegaConf interprets it."""

    def represent_text(self, text: str) -> yaml.Node:
        """Quote all text but plain names and paths."""
        plain = re.fullmatch(r"[A-Za-z_/][\w./-]*", text)
        return self.represent_scalar("tag:yaml.org,2002:str", escape(text), None if plain else '"')

    def represent_inline_list(self, entries: list[Any]) -> yaml.Node:
        return self.represent_sequence("tag:yaml.org,2002:seq", entries, flow_style=True)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_inline_list)


def escape(value: Any) -> Any:
    """Return the value with each `${` made literal for OmegaConf."""
    if isinstance(value, dict):
        return {name: escape(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return [escape(entry) for entry in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def to_yaml(config: Config) -> str:
    """Return every key as YAML, from which --config builds an equal Config."""
    tree = dataclasses.asdict(config)
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**20)


def packaged_configs() -> list[str]:
    """Return the file names of the configs that come with pipetrain."""
    return sorted(path.name for path in PACKAGED_DIR.glob("*.yaml"))


def architectures() -> list[str]:
    """Return the names that --arch takes."""
    return sorted(path.stem for path in (PACKAGED_DIR / "model").glob("*.yaml"))


def find_config(name: str) -> Path:
    """Return the named file, or else the packaged config. The suffix may be left out."""
    typed = os.path.expanduser(name)  # noqa: PTH111 (Path raises for an unknown ~user)
    candidates = [Path(typed + suffix) for suffix in ("", ".yaml", ".yml")]
    if "/" not in typed:
        candidates.append(PACKAGED_DIR / (re.sub(r"\.ya?ml$", "", typed) + ".yaml"))
    for path in candidates:
        if path.exists() and not path.is_dir():
            return path
    packaged = packaged_configs()
    raise UserError(
        f"--config {name} is neither a file nor a packaged config ({', '.join(packaged)})."
        + did_you_mean(typed, packaged)
    )


def read_config(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the keys that the file takes from its defaults list, and those that it sets itself."""
    text = read_text(path)
    try:
        tree = yaml.load(text, _Loader)
        defaults = tree.pop("defaults", None) if isinstance(tree, dict) else None
        direct = upgrade_settings(flatten({} if tree is None else tree))
        if not defaults:
            return {}, direct
        composed = compose_defaults(defaults, direct, path.parent)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{path}{line} is not valid YAML: {error.problem}. "
            "Write `key: value`, indent with spaces and put unusual text in quotes."
        ) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    inherited = {name: value for name, value in composed.items() if name not in direct}
    return inherited, {name: composed[name] for name in direct}


def compose_defaults(defaults: Any, direct: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Compose a Hydra defaults list with the keys in `direct`, and return the dotted keys.

    Entries are looked up among the packaged configs, and then in `folder`.
    """
    import hydra  # Slow to import, and most commands have no such list.
    from hydra.core.config_store import ConfigStore
    from hydra.errors import HydraException, MissingConfigException
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    if not isinstance(defaults, list):
        raise UserError(f"defaults must be a list, such as [iwslt], but is {defaults!r}.")
    node = {
        "defaults": defaults if "_self_" in defaults else [*defaults, "_self_"],
        "hydra": {"searchpath": [escape(f"file://{folder.resolve()}")]},
        **nest(direct),
    }
    try:
        # Stored rather than named: Hydra misses .yml files, and recurses on a config.yaml.
        ConfigStore.instance().store("_pipetrain_", node)
        with (
            hydra.initialize_config_dir(str(PACKAGED_DIR), version_base="1.3"),
            warnings.catch_warnings(action="ignore", category=UserWarning),  # on a missing _self_
        ):
            composed = hydra.compose("_pipetrain_")
    except MissingConfigException as error:
        missing = str(error.missing_cfg_file)
        known = [
            str(path.relative_to(PACKAGED_DIR).with_suffix(""))
            for path in PACKAGED_DIR.rglob("*.*")
        ]
        raise UserError(
            f"{missing}.yaml is neither among the packaged configs nor in {folder.resolve()}."
            + did_you_mean(missing, known)
        ) from None
    except RecursionError:
        raise UserError("a file in the defaults list includes itself. Remove that entry.") from None
    except (HydraException, OmegaConfBaseException, ValueError, yaml.YAMLError) as error:
        raise UserError(f"the defaults list cannot be composed: {error}") from None
    return flatten(OmegaConf.to_container(composed))
