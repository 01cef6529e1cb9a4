"""`msamp plan`: its figures, its advice, and its bytes against a real link."""

import json
import re
import sys
from unittest import mock

import pytest
import torch
from commands import behind_a_link

from msamp._cli import job_options, main
from msamp._cli.forecast import calls, model

EXAMPLE = "--parameters 7B --nodes 4x8 --link 100gbit --strategy fsdp --tokens 8192"


@pytest.fixture
def plan(capsys):
    def run(more=""):
        assert main(["plan", *f"{EXAMPLE} {more} --json".split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_the_example_agrees_with_arithmetic(plan):
    report = plan()
    stock, ours = (report["forecasts"][name] for name in ("stock bf16", "e4m3"))
    assert stock["bytes_leaving_node"] == pytest.approx(3 * 2 * 7e9 * 31 / 32)
    assert ours["bytes_leaving_node"] == pytest.approx(3 * (1 + 4 / 128) * 7e9 * 3 / 4, rel=0.002)
    assert ours["link_seconds"] == pytest.approx(ours["bytes_leaving_node"] * 8 / 100e9)
    optimizer = 28 * 7e9 / 32 / 2e12
    assert stock["compute_seconds"] == pytest.approx(6 * 7e9 * 8192 / 400e12 + optimizer)
    assert stock["step_seconds"] == pytest.approx(stock["link_seconds"] + optimizer)
    assert stock["state_bytes"] == 16 * 7e9 / 32
    assert ours["state_bytes"] - ours["state_bytes_with_low_bit_adam"] == 4.9375 * 7e9 / 32
    assert report["recommended_format"] == "e4m3"
    assert report["memory_problem"] is None
    assert plan("--link 12.5 GB/s --strategy FSDP2 --parameters 7e9 --nodes 4 X 8") == report


def test_local_steps_agree_with_arithmetic(plan):
    local = plan("--link 1gbit")["forecasts"]["local steps"]
    assert local["bytes_leaving_node"] == pytest.approx(2 * 3 / 4 * 7e9 * 2.25 / 8 / 30, rel=0.002)
    assert local["link_seconds"] == pytest.approx(local["bytes_leaving_node"] * 8 / 1e9)
    assert local["step_seconds"] == pytest.approx(6 * 7e9 * 8192 / 400e12, rel=0.03)
    assert local["state_bytes"] == pytest.approx((16 + 6.4) * 7e9 / 8, rel=0.02)
    slow = plan("--link 100mbit")["forecasts"]["local steps"]
    assert slow["step_seconds"] == slow["link_seconds"]


@pytest.mark.parametrize(
    ("more", "is_advised"),
    [
        ("--link 1gbit", True),
        ("--link 1gbit --strategy ddp --parameters 1B", True),
        ("--link 1gbit --strategy ddp", False),  # The state cannot fit.
        ("--link 1gbit --parameters 70B", False),  # It fits the cluster, but not one node.
        ("--link 1gbit --strategy zero3", False),
        ("--link 200gbit", False),
        ("--link 1gbit --nodes 18x4 --nvlink 72", False),
    ],
)
def test_local_steps_are_advised_only_where_they_gain_and_fit(plan, more, is_advised):
    report = plan(more)
    assert report["recommends_local_steps"] is is_advised
    assert ("local_steps(" in report["recommendation"]) is is_advised
    assert ("cost 6% to 25%" in report["recommendation"]) is is_advised


@pytest.mark.parametrize(
    ("more", "format"),
    [
        ("--link 3200gbit", None),
        ("--nodes 1x8", None),
        ("--nodes 1x1", None),
        ("--gpu-speed 10T", None),
        ("--strategy ddp --link 10gbit", "int2"),
        ("--nodes 1x8 --node-link 8GB/s", "e4m3"),
        ("--nodes 1x8 --nvlink 2 --node-link 4GB/s", "e4m3"),
        ("--nodes 18x4 --nvlink 72 --link 10gbit", None),
        ("--nodes 36x4 --nvlink 72 --link 1gbit", "e4m3"),
        ("--nodes 36x4 --nvlink 72", None),
        ("--micro-batches 4", "e4m3"),
        ("--tokens 32768", None),
        ("--strategy ddp --link 50gbit --micro-batches 512", None),
        ("--strategy ddp --link 10gbit --trainable 0.5%", None),
        ("--link 800gbit", None),
        ("--link 800gbit --active 10%", "e4m3"),
    ],
)
def test_the_advice_follows_the_bottleneck(plan, more, format):
    report = plan(more)
    assert report["recommended_format"] == format
    assert ("will not help you" in report["recommendation"]) == (format is None)
    assert ("2.4% with Muon" in report["recommendation"]) == (format == "e2m1")


@pytest.mark.parametrize(
    ("strategy", "times"), [("ddp", 1), ("zero1", 1), ("zero2", 3), ("fsdp", 4), ("hsdp", 4)]
)
def test_micro_batches_repeat_only_the_traffic_that_each_has(plan, strategy, times):
    one, four = (
        plan(f"--strategy {strategy} --micro-batches {count}")["forecasts"]["stock bf16"]
        for count in (1, 4)
    )
    assert four["bytes_leaving_node"] == pytest.approx(times * one["bytes_leaving_node"])
    assert four["compute_seconds"] - one["compute_seconds"] == pytest.approx(18 * 7e9 * 8192 / 4e14)


def test_recomputation_lora_and_experts_change_the_operations(plan):
    def stock(more):
        return plan(f"--nodes 64x8 {more}")["forecasts"]["stock bf16"]

    for more, operations in {
        "--recompute": 8,
        "--trainable 70M": 4.02,
        "--active 25 %": 1.5,
    }.items():
        expected = operations * 7e9 * 8192 / 400e12
        assert stock(more)["compute_seconds"] == pytest.approx(expected, rel=0.002)
    lora = stock("--trainable 1%")
    assert lora["bytes_leaving_node"] == pytest.approx((2 + 0.01) * 2 * 7e9 * 511 / 512)
    assert lora["state_bytes"] == pytest.approx((2 + 0.01 * 14) * 7e9 / 512)


@pytest.mark.parametrize(("nodes", "domains"), [("12500x8", 12500), ("36x4 --nvlink 72", 2)])
def test_a_large_cluster_follows_the_cost_model_from_a_small_plan(plan, nodes, domains):
    with mock.patch.object(calls, "Topology", wraps=calls.Topology) as planned:
        calls._planned.cache_clear()
        ours = plan(f"--nodes {nodes} --strategy ddp")["forecasts"]["e4m3"]
    leaving = ours["bytes_leaving_node"] * (18 if domains == 2 else 1)
    assert leaving == pytest.approx(2 * (1 - 1 / domains) * 7e9 * 132 / 128, rel=0.002)
    assert max(len(call.args[0]) for call in planned.call_args_list) <= 64


def test_a_measured_bandwidth_stands_for_the_slowest_link(capsys):
    def report(words):
        assert main(["plan", "--parameters", "7B", "--json", *words.split()]) == 0
        return capsys.readouterr().out

    assert report("--nodes 4x8 --busbw 11GB/s") == report("--nodes 4x8 --link 88gbit")
    assert report("--nodes 1x8 --busbw 11GB/s") == report("--nodes 1x8 --node-link 11GB/s")
    for cluster in ("--nodes 36x4 --nvlink 72", "--nodes 1x8 --nvlink 2"):
        stock = json.loads(report(f"{cluster} --busbw 10GB/s"))["forecasts"]["stock bf16"]
        seconds = stock["link_seconds"] or stock["inside_node_seconds"]
        assert seconds == pytest.approx(4 * 7e9 / 10e9, rel=0.13)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("--strategy ddp", "With low-bit Adam it leaves"),
        ("--strategy ddp --gpu-memory 40 GiB", "Try --strategy fsdp"),
        ("--parameters 405B", "Try more GPUs"),
    ],
)
def test_it_says_if_the_state_cannot_fit(plan, more, words):
    assert re.search(f"cannot fit a GPU.*{words}", plan(more)["memory_problem"])


SMALL = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": 3000}
CONFIGS = {
    "gpt2": {},
    "gpt_neox": SMALL,
    "llama": SMALL | {"num_key_value_heads": 2},
    "gemma2": SMALL | {"num_key_value_heads": 2},
    "mixtral": SMALL,
    "qwen2_moe": SMALL | {"num_key_value_heads": 8},
    "deepseek_v3": SMALL | {"num_key_value_heads": 8, "first_k_dense_replace": 1},
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_hugging_face_config_gives_the_models_sizes(tmp_path, kind):
    import transformers

    (config := transformers.AutoConfig.for_model(kind, **CONFIGS[kind])).save_pretrained(tmp_path)
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(config)
    found = job_options._config(str(tmp_path))
    experts = [p for name, p in built.named_parameters() if ".experts." in name]
    idle = sum(p.numel() * (1 - config.num_experts_per_tok / len(p)) for p in experts)
    assert found.parameters == pytest.approx(built.num_parameters(), rel=0.002)
    assert found.active == pytest.approx(built.num_parameters() - idle, rel=0.002)


@pytest.mark.parametrize(
    ("kind", "within"), [("ernie4_5_moe", 0.001), ("llama4_text", 0.001), ("jamba", 0.04)]
)
def test_other_layouts_of_experts_are_counted(kind, within):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind)
    with torch.device("meta"):
        real = AutoModelForCausalLM.from_config(config).num_parameters()
    assert model.of_config(config.to_dict()).parameters == pytest.approx(real, rel=within)


def test_experts_that_it_cannot_count_are_refused():
    dense = {"d_model": 64, "n_layers": 2, "n_heads": 2, "vocab_size": 9}
    with pytest.raises(ValueError, match=r"not known \(moe_num_experts\)"):
        model.of_config(dense | {"ffn_config": {"moe_num_experts": 16}})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "my config.json").write_text(
        json.dumps(SMALL, indent=1), encoding, newline="\r\n"
    )
    assert job_options._config(str(path)) == model.of_config(SMALL)


@pytest.mark.parametrize(
    ("strategy", "bytes_a_parameter"),
    [("ddp", 16), ("hsdp", 2), ("ZeRO-1", 4 + 12 / 32), ("zero 2", 2 + 14 / 32), ("zero3", 0.5)],
)
def test_each_strategy_has_its_state_and_sends_less(plan, strategy, bytes_a_parameter):
    rows = plan(f"--strategy {strategy}")["forecasts"]
    assert rows["stock bf16"]["state_bytes"] == 7e9 * bytes_a_parameter
    sent = [rows[name]["bytes_leaving_node"] for name in ("e2m1", "int8", "stock bf16")]
    assert 0 < sent[0] < sent[1] < 0.52 * sent[2]


def test_the_table_calls_itself_a_calculation_and_ends_with_advice(capsys):
    assert main(["plan", *EXAMPLE.split()]) == 0
    printed = capsys.readouterr().out
    assert "a calculation, not a measurement" in printed
    assert printed.splitlines()[-1].endswith("use the default recipe.")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--nodes 32", "like 4x8"),
        ("--nodes 0x8", "from 1 to"),
        ("--strategy zero", "one of ddp"),
        ("--trainable 0.5", "a share or a percentage"),
        ("--trainable 150%", "up to 100"),
        ("--active 8B", "cannot be more"),
        ("--nvlink 3", "an even share"),
        ("--busbw 1GB/s", "give one of them"),
        ("--gpu-memory 80", "with its unit"),
        ("--config nowhere", "No such file"),
        (f"--config {__file__}", "cannot size a model"),
    ],
)
def test_a_mistake_is_named(capsys, more, message):
    with pytest.raises(SystemExit):
        sys.exit(main(["plan", *f"{EXAMPLE} {more}".split()]))
    assert message in capsys.readouterr().err


def test_its_bytes_are_those_of_the_link():
    options = "--link=1gbit", "--repeats=1", "--formats=e2m1", "--strategies", "ddp", "fsdp", "hsdp"
    results = behind_a_link("2x2", "benchmarks/forecast.py", *options)
    found = [result["bytes_forecast_to_measured"] for result in results]
    assert found == pytest.approx([1, 1, 1], rel=0.03)
