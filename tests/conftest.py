import contextlib
import gc
import os
import sys

import pytest
from ranks import Pool

# With more threads than cores, Gloo's thread preempts the one that holds its lock, and then spins
# for a tick. Batch scheduling stops that, and every process that a test starts inherits it.
if sys.platform == "linux":
    with contextlib.suppress(OSError):  # Some sandboxes refuse it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    gc.freeze()  # As in `ranks.keep_light`.


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings report leaks at exit.


@pytest.fixture(scope="session")
def ranks():
    pool = Pool()
    yield pool
    pool.close()
