"""A pool of ranks that tests share, so that a multi-rank case costs milliseconds.

def _sums(numel):                       # module level: it is pickled by name
    ...                                 # runs on each rank, inside a default group
def test_sums(ranks):
    results = ranks(3).run(_sums, 100)  # one result for each rank
"""

import contextlib
import faulthandler
import gc
import io
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from devices import BACKEND, ON_GPU, take_a_gpu

TIMEOUT = 180
MOST_THREADS = 100
MOST_RANKS = 4
"""In a test on GPUs."""

PRELOADED = ["torch", "torch._dynamo", "torch.distributed.fsdp", "pytest"]
"""What is imported once for all ranks. Each folder's conftest.py adds its frameworks."""


def forking():
    """Return a context whose processes start at once. Its server has run no OpenMP."""
    if torch.cuda.is_available():  # Importing a framework can start CUDA, which a fork breaks.
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    return context


def keep_light():
    """Call it first in a forked rank."""
    torch.set_num_threads(1)
    gc.freeze()  # Or each collection spends half a second on what was preloaded.


class RankError(AssertionError):
    pass


def _dumps(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _loads(data):
    return torch.load(io.BytesIO(data), "cpu", weights_only=False)


def _serve(pipe):
    faulthandler.enable()
    keep_light()
    with contextlib.suppress(EOFError):
        while True:
            request = pipe.recv_bytes()
            try:
                function, args, kwargs = _loads(request)
                reply = _dumps((True, function(*args, **kwargs)))
            except BaseException:
                reply = _dumps((False, traceback.format_exc()))
            pipe.send_bytes(reply)


def _join(rank, nodes, store):
    """Make the default group anew. `nodes` has the node of each rank."""
    _leave()
    node = nodes[rank]
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(len(nodes)),
        GROUP_RANK=str(node),
        LOCAL_RANK=str(nodes[:rank].count(node)),
        LOCAL_WORLD_SIZE=str(nodes.count(node)),
        GLOO_SOCKET_IFNAME="lo",
    )
    if ON_GPU:
        take_a_gpu(rank)
    timeout = timedelta(seconds=TIMEOUT / 2)
    dist.init_process_group(BACKEND, f"file://{store}", timeout, len(nodes), rank)


def _leave():
    if dist.is_initialized():
        dist.destroy_process_group()
        gc.collect()  # A group's threads go on polling until it is freed.


def _fresh(function, args, kwargs):
    import msamp

    msamp.reset_stats()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        return function(*args, **kwargs)


class Pool:
    """Processes that are started when first needed, and regrouped when the layout changes."""

    def __init__(self):
        self._workers = []
        self._nodes = None
        self._folder = tempfile.TemporaryDirectory()
        self._stores = 0

    def __call__(self, size=None, *, nodes=None, fresh=False):
        """Use `size` ranks on one node, or a rank for each entry of `nodes`, like (0, 0, 1, 1).

        `fresh` makes a new default group even if the layout is the same.
        """
        nodes = tuple(nodes or (0,) * size)
        if fresh or nodes != self._nodes:
            context = forking()
            while len(self._workers) < len(nodes):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs,), daemon=True)
                process.start()
                theirs.close()
                self._workers.append((process, ours))
            self._stores += 1
            store = os.path.join(self._folder.name, str(self._stores))
            self._each(
                (_join, (rank, nodes, store), {}) if rank < len(nodes) else (_leave, (), {})
                for rank in range(len(self._workers))
            )
            self._nodes = nodes
        return self

    def run(self, function, *args, **kwargs):
        """Call `function` on each rank, with `msamp.stats()` reset and torch's seed at 0."""
        return self._each([(_fresh, (function, args, kwargs), {})] * len(self._nodes))

    def replace_if_crowded(self):
        """Megatron's models are never freed, nor their groups, whose threads go on polling."""
        threads = (len(os.listdir(f"/proc/{process.pid}/task")) for process, _ in self._workers)
        if max(threads, default=0) > MOST_THREADS:
            self.close()

    def close(self):
        for process, pipe in self._workers:
            pipe.close()
            process.kill()
            process.join()
        self._workers, self._nodes = [], None

    def _each(self, requests):
        waiting = {}
        for rank, request in enumerate(requests):
            pipe = self._workers[rank][1]
            pipe.send_bytes(_dumps(request))
            waiting[pipe] = rank
        results = [None] * len(waiting)
        deadline = time.monotonic() + TIMEOUT
        try:
            while waiting:
                ready = multiprocessing.connection.wait(
                    waiting, max(0, deadline - time.monotonic())
                )
                if not ready:
                    raise RankError(f"ranks {sorted(waiting.values())} timed out")
                for pipe in ready:
                    rank = waiting.pop(pipe)
                    succeeded, results[rank] = _loads(pipe.recv_bytes())
                    if not succeeded:
                        raise RankError(f"rank {rank} failed:\n{results[rank]}")
        except BaseException:
            self.close()  # The other ranks may be stuck in a collective.
            raise
        return results
