"""Finding NVLink and xGMI domains, the grid that is built on them, and the back ends' names."""

import ctypes
import functools
from types import SimpleNamespace
from unittest import mock

import clusters
import pynvml
import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits, normal, on_the_wire
from schedules import schedule
from torch.distributed import distributed_c10d as c10d

import msamp
import msamp.distributed as md
from msamp._wire.planning.topology import Topology
from msamp._wire.running import fast_links, subgroups, torch_groups


class Library:
    """Answers nvidia-ml-py as NVIDIA's library would, for a host of four GPUs."""

    def __init__(self, links=(), switch=False, clique=None):
        self._links, self._switch, self._clique = list(map(set, links)), switch, clique
        self.nvmlInitWithFlags = self.nvmlShutdown = lambda *_: 0

    def _answer(self, pointer, value):
        ctypes.cast(pointer, ctypes.POINTER(ctypes.c_uint))[0] = value
        return 0

    def _index(self, gpu):
        return ctypes.cast(gpu, ctypes.c_void_p).value - 1

    def nvmlDeviceGetCount_v2(self, count):
        return self._answer(count, 4)

    def nvmlDeviceGetHandleByIndex_v2(self, index, gpu):
        return self._answer(gpu, index.value + 1)

    def nvmlDeviceGetHandleByUUID(self, uuid, gpu):
        return self._answer(gpu, int(uuid.value.removeprefix(b"GPU-")) + 1)

    def nvmlDeviceGetUUID(self, gpu, text, length):
        text.value = b"GPU-%d" % self._index(gpu)
        return 0

    def nvmlDeviceGetP2PStatus(self, a, b, kind, status):
        return self._answer(status, 0 if {self._index(a), self._index(b)} in self._links else 5)

    def nvmlDeviceGetNvLinkRemoteDeviceType(self, gpu, link, kind):
        return self._answer(kind, 2) if self._switch else pynvml.NVML_ERROR_NOT_SUPPORTED

    def nvmlDeviceGetGpuFabricInfo(self, gpu, fabric):
        fabric._obj.state = 3  # As on an H100 that is in no rack.
        if self._clique:
            fabric._obj.clusterUuid[0], fabric._obj.cliqueId = 7, self._clique(self._index(gpu))
        return 0


def domains_of_four(monkeypatch):
    def properties(device):
        address = {"pci_domain_id": 0, "pci_bus_id": 16 + device.index, "pci_device_id": 0}
        return SimpleNamespace(uuid=device.index, **address)

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    names = [fast_links.domain(torch.device("cuda", gpu)) for gpu in range(4)]
    return "".join("abcd"[names.index(name)] if name else "-" for name in names)


RACK = Library(switch=True, clique=lambda gpu: gpu // 3)


@pytest.mark.parametrize(
    ("library", "variables", "domains"),
    [
        (Library(), {}, "----"),
        (Library(links=[(0, 1), (2, 3)]), {}, "aacc"),
        (Library(links=[(0, 1), (1, 2)]), {}, "aaa-"),
        (Library(switch=True), {}, "aaaa"),
        (RACK, {}, "aaad"),
        (RACK, {"NCCL_MNNVL_ENABLE": "0"}, "aaaa"),
        (RACK, {"NCCL_CUMEM_ENABLE": "0"}, "aaaa"),
        (RACK, {"NCCL_P2P_DISABLE": "1"}, "----"),
        (RACK, {"NCCL_P2P_LEVEL": "loc"}, "----"),
        (SimpleNamespace(), {}, "----"),
    ],
)
def test_gpus_share_a_domain_if_nccl_can_use_nvlink(monkeypatch, library, variables, domains):
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert domains_of_four(monkeypatch) == domains


def test_ranks_that_nccl_takes_for_separate_hosts_share_no_domain(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", Library(switch=True))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    assert domains_of_four(monkeypatch) == "aaaa"
    here = fast_links.domain(torch.device("cuda", 0))
    monkeypatch.setenv("NCCL_HOSTID", "another")
    assert fast_links.domain(torch.device("cuda", 0)) != here


def test_amds_gpus_share_a_domain_if_they_are_in_one_hive(monkeypatch, tmp_path):
    files = ["cpu_cores_count 64\nlocation_id 0\ndomain 0\nhive_id 0\n"]
    for gpu, hive in enumerate([2**63 + 5, 2**63 + 5, 9, 0]):
        files.append(f"location_id {(16 + gpu) << 8 | 1}\ndomain 0\nhive_id {hive}\n")
    for node, text in enumerate(files):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(text)
    monkeypatch.setattr(fast_links, "_AMD_TOPOLOGY", tmp_path)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert domains_of_four(monkeypatch) == "aac-"


@pytest.mark.parametrize(
    ("nodes", "linked", "domains", "nvlinked"),
    [
        ("aaaa", [0, 0, 0, 0], [0, 1, 2, 3], False),
        ("aaaa", [7, 7, 7, 7], [0, 1, 2, 3], True),
        ("aabb", [7, 7, 7, 7], [0, 1, 2, 3], True),
        ("aaaa", [7, 7, 8, 8], [0, 0, 1, 1], False),
        ("aaaa", [7, 7, 0, 0], [0, 0, 1, 2], False),
        ("aabbccdd", [7] * 4 + [8] * 4, [0] * 4 + [1] * 4, False),
        ("aaaabbbb", [5, 5, 6, 6, 7, 7, 8, 8], [0] * 4 + [1] * 4, False),
        ("aabbc", [7, 7, 7, 7, 0], [0, 0, 0, 0, 1], False),
    ],
    ids=["PCIe", "a node", "a rack", "pairs", "a pair", "two racks", "nodes of pairs", "mixed"],
)
def test_the_grid_has_the_slowest_links_between_its_rows(nodes, linked, domains, nvlinked):
    topology = Topology.of(nodes, 0, linked)
    assert (topology.domain_of.tolist(), topology.nvlinked) == (domains, nvlinked)


def named(backend):
    return mock.patch.object(torch_groups, "backend_name", return_value=backend)


def in_domain(name):
    return mock.patch.object(fast_links, "domain", return_value=name)


def _under_each_name():
    for backend in ("nccl", "nccl2", "nccl-lazy", "nccl-legacy", "rccl"):
        with named(backend), in_domain(None), schedule("collectives") as channel:
            assert channel.topology().two_level
        with named(backend), in_domain("rack"), schedule("collectives") as channel:
            assert channel.why_off() == "one NVLink domain"
    with in_domain("rack"), schedule("collectives") as channel:  # Gloo does not use NVLink.
        assert channel.why_off() is None


def test_a_back_end_of_any_name_gets_two_levels_and_the_nvlink_rule(ranks):
    ranks(nodes=(0, 0, 1, 1)).run(_under_each_name)


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a torch that has NCCL")
def test_this_torchs_default_gpu_back_end_is_recognised_and_its_options_are_kept():
    """`make matrix` runs it. NCCL needs a GPU to start, so a fake back end gets its arguments."""
    name = dist.get_default_backend_for_device("cuda")
    options, gpu = (
        c10d.ProcessGroupNCCL.Options(is_high_priority_stream=True),
        torch.device("cuda:3"),
    )
    options.config.max_ctas, options.config.net_name = 12, "Socket"
    made = []

    def helper(size, rank, ranks, backend, store, group_name, options, timeout, **more):
        made.append((backend, options, timeout, more["device_id"], world.bound_device_id))
        return stock(size, rank, ranks, "fake", store, group_name, timeout=timeout)

    stock = c10d._new_process_group_helper
    with (
        clusters.fake_group(4),
        mock.patch.object(dist, "get_backend_config", return_value=f"cpu:gloo,cuda:{name}"),
        mock.patch.object(
            torch_groups, "backend_of", return_value=SimpleNamespace(options=options)
        ),
        mock.patch.object(c10d, "_new_process_group_helper", helper),
    ):
        world = dist.group.WORLD
        world.bound_device_id = gpu
        for spelling in {name, getattr(c10d.ProcessGroupNCCL, "__name__", name).lower()}:
            with named(spelling):
                assert not torch_groups.goes_through_the_host(world, gpu)
                assert subgroups.can_subdivide(world, gpu)
        subgroups.make(world, gpu, "rail", [1, 3], 0)
        assert world.bound_device_id == gpu
    ((backend, given, timeout, device, splits_on),) = made
    assert (backend, timeout, device, splits_on) == (name, options._timeout, gpu, None)
    assert given is not options
    assert (given.config.max_ctas, given.config.net_name) == (12, "Socket")
    assert given.is_high_priority_stream


def test_sends_need_no_other_rank_to_start_on_a_cpus_back_end():
    with clusters.fake_group(2):
        md.isend(torch.ones(32, 128), 0).wait()
    assert msamp.stats()["send"]["bytes_sent"] > 0


def _sends():
    rank, rows = dist.get_rank(), functools.partial(normal, 32, 128)
    got = [torch.empty(32, 128) for _ in range(2)]
    batch = [dist.P2POp(dist.isend, rows(seed=rank), (rank + step) % 3) for step in (1, 2)]
    batch += [dist.P2POp(dist.irecv, x, (rank + 1 + i) % 3) for i, x in enumerate(got)]
    with named("nccl2"), in_domain("pair" if rank < 2 else "other"), schedule("sends"):
        for work in md.batch_isend_irecv(batch):
            work.wait()
    for index, x in enumerate(got):
        sent = rows(seed=(peer := (rank + 1 + index) % 3))
        assert_same_bits(x, sent if max(rank, peer) < 2 else on_the_wire(sent))
    return msamp.stats()["send"]["exact"]


def test_sends_inside_an_nvlink_domain_are_exact(ranks):
    assert ranks(3, fresh=True).run(_sends) == [{"one NVLink domain": 4096}] * 2 + [{}]
    ranks(3, fresh=True)
