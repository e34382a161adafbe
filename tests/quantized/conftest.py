from tests.pretrained.conftest import saved  # noqa: F401
from tests.pretrained.test_tuning import tune  # noqa: F401
