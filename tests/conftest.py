import pytest
from ranks import Pool


@pytest.fixture(scope="session")
def ranks():
    pool = Pool()
    yield pool
    pool.close()
