import re

import pytest

from pipetrain.cli import fairseq_flags
from pipetrain.config import ConfigRequest, packaged_configs
from tests.config.reference import PAGES, refreshed

CONFIGURATION, MIGRATION = PAGES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_tables_are_current(page):
    current = page.read_text(encoding="utf-8") == refreshed(page)
    assert current, "run python -m tests.config.reference"


def test_every_fairseq_flag_and_packaged_config_is_documented():
    documented = set(re.findall(r"--[\w-]+", MIGRATION.read_text(encoding="utf-8")))
    assert set(fairseq_flags.TAKES_VALUE) <= documented
    page = CONFIGURATION.read_text(encoding="utf-8")
    assert [name for name in packaged_configs() if f"`{name}`" not in page] == []


def test_the_example_file_works(tmp_path):
    example = re.search(r"```yaml\n(.*?)```", CONFIGURATION.read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "example.yaml").write_text(example[1])
    config = ConfigRequest.read(str(tmp_path / "example.yaml")).config()
    assert config.checkpoint.save_dir == "runs/lr-0.0007"
    assert config.model.arch == "transformer_iwslt_de_en"
