import pytest
from ranks import PRELOADED

PRELOADED += ["megatron.core.models.gpt", "megatron.core.optimizer"]


@pytest.fixture(autouse=True)
def _uncrowded(ranks):
    ranks.replace_if_crowded()
