import deepspeed_runs as runs
import pytest
import torch
import torch.distributed as dist
from checks import ONE_ROUNDING, TWO_ROUNDINGS, assert_replicated, assert_same_bits, error, largest
from deepspeed_runs import build, config, flat, train
from torch import nn

import msamp

LEVELS = [(s, level) for s in range(4) for level in ("O1", "O2", "O3") if (s, level) != (0, "O3")]
ROUNDED_WEIGHTS = 0.08
"""In stage 3 at O3, the gradients are also those of weights that were rounded to FP8."""

FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def _against_stock(stage, level, **options):
    stock, ours = build(config(stage, **options)), build(config(stage, level, **options))
    start = flat(runs.masters(stock))
    expected = runs.first_gradients(stock)
    assert not msamp.stats()
    got = runs.first_gradients(ours)
    rounded_weights = (stage, level) == (3, "O3")
    bound = ROUNDED_WEIGHTS if rounded_weights else ONE_ROUNDING if stage else TWO_ROUNDINGS
    gradients = error(flat(got), flat(expected))
    assert 0.005 < gradients < bound, gradients
    assert largest(error(got[name], expected[name]) for name in got) < 1.5 * bound
    assert runs.share_sent("gradients") < 0.55
    if stock.get_global_grad_norm():
        norms = (float(engine.get_global_grad_norm()) for engine in (ours, stock))
        assert next(norms) == pytest.approx(next(norms), rel=0.02)

    train(stock, 4), train(ours, 4)
    updates = error(flat(runs.masters(ours)) - start, flat(runs.masters(stock)) - start)
    assert updates < 0.2
    runs.assert_replicas_agree(ours)
    assert runs.has_low_bit_state(ours) == (level != "O1")
    assert ("deepspeed_weights" in msamp.stats()) == (level == "O3")
    weights, masters = runs.weights(ours), runs.masters(ours)
    distance = error(flat(weights), flat(masters))
    assert distance < 0.003
    if level == "O3":
        assert runs.share_sent("weights", weights["up.weight"].itemsize) < 0.55
        for name in ("norm.weight", "up.bias"):
            assert_same_bits(weights[name], masters[name].to(weights[name].dtype))
    return gradients, updates, distance


@pytest.mark.parametrize(("stage", "level"), LEVELS)
def test_each_stage_and_level_tracks_the_stock_engine(ranks, stage, level):
    print(ranks(2).run(_against_stock, stage, level, gradient_clipping=0.5)[0])


VARIANTS = {
    "fp32": ((0, 2, 3), {"dtype": "fp32"}),
    "fp16": ((0, 1, 3), {"dtype": "fp16"}),
    "accumulation": ((0, 1, 2, 3), {"gradient_accumulation_steps": 2}),
    "overlap": ((1, 2, 3), {"zero": {"overlap_comm": True}}),
    "no_reduce_scatter": ((2, 3), {"zero": {"reduce_scatter": False}}),
    "scattered": ((1, 2, 3), {"zero": {"contiguous_gradients": False}}),
    "single_rank_buckets": ((2,), {"zero": {"use_multi_rank_bucket_allreduce": False}}),
    "small_buckets": ((2, 3), {"zero": {"reduce_bucket_size": 10_000}}),
    "fp32_sums": (
        (1, 2, 3),
        {**FP32_SUMS, "gradient_accumulation_steps": 2, "gradient_clipping": 0.5},
    ),
    "fp32_sums_scattered": ((2,), {**FP32_SUMS, "zero": {"contiguous_gradients": False}}),
    "predivide": ((0,), {"gradient_predivide_factor": 2.0}),
    "sum": ((0, 2), {"gradient_allreduce_op": "sum"}),
    "offload": ((2,), {"zero": OFFLOAD, "zero_force_ds_cpu_optimizer": False}),
    "offload_all": (
        (3,),
        {
            "zero": OFFLOAD | {"offload_param": {"device": "cpu"}},
            "zero_force_ds_cpu_optimizer": False,
        },
    ),
}


@pytest.mark.parametrize(
    ("name", "stage"), [(name, stage) for name, (stages, _) in VARIANTS.items() for stage in stages]
)
def test_each_setting_tracks_the_stock_engine(ranks, name, stage):
    ranks(2).run(_against_stock, stage, "O3" if stage else "O2", **VARIANTS[name][1])


def _round_robin():
    """DeepSpeed's accessors misread this layout, so compare the weights' updates."""
    updates = []
    for level in (None, "O3"):
        engine = build(config(2, level, "fp32", zero={"round_robin_gradients": True}))
        start = flat(runs.weights(engine))
        train(engine, 3)
        updates.append(flat(runs.weights(engine)) - start)
    assert 0.005 < error(updates[1], updates[0]) < 0.1
    runs.assert_replicas_agree(engine)


def test_parameters_in_round_robin_order_track_the_stock_engine(ranks):
    ranks(2).run(_round_robin)


def _bytes_of_a_step(options):
    engine = build(config(level="O1", **options))
    train(engine)
    values = sum(parameter.numel() for parameter in runs.trained(engine).values())
    return msamp.stats()["deepspeed_gradients"]["bytes_sent"] / values


@pytest.mark.parametrize(
    "options",
    [
        {"stage": 1},
        {"stage": 1, **FP32_SUMS},
        {"stage": 2, "zero": {"reduce_scatter": False}},
        {"stage": 2, "zero": {"contiguous_gradients": False}},
    ],
)
def test_a_gradient_goes_only_to_its_owner(ranks, options):
    assert 0.9 < sum(ranks(2).run(_bytes_of_a_step, options)) < 1.1  # An all-reduce sends 2.


def _overflow(stage):
    engine = build(config(stage, "O3" if stage else "O2", "fp16"))
    train(engine)
    before, scale = flat(runs.weights(engine)), _loss_scale(engine)
    train(engine, loss_factor=1e9 if dist.get_rank() == 1 else 1.0)
    assert engine.skipped_steps == 1
    assert _loss_scale(engine) == scale / 2
    assert_same_bits(flat(runs.weights(engine)), before)
    train(engine)
    after = flat(runs.weights(engine))
    assert after.isfinite().all()
    assert not torch.equal(after, before)


def _loss_scale(engine):
    return getattr(engine.optimizer, "loss_scale_config", engine.optimizer).cur_scale


@pytest.mark.parametrize("stage", range(4))
def test_overflow_on_one_rank_skips_the_step_on_all(ranks, stage):
    ranks(2).run(_overflow, stage)


def _long_run():
    engine = build(config(2, "O3"))
    losses = train(engine, 60)
    assert losses[-1] < losses[0] / 2
    return error(flat(runs.weights(engine)), flat(runs.masters(engine)))


def test_weights_sent_as_differences_do_not_drift_from_the_masters(ranks):
    distance = ranks(2).run(_long_run)[0]
    print(distance)
    assert distance < 0.003


def _beside_an_fp8_engine(stage):
    module = runs.deepspeed()
    hooked, module.initialize = module.initialize, module.initialize.__wrapped__
    try:
        alone = build(config(stage))
    finally:
        module.initialize = hooked
    train(alone, 2)
    fp8, beside = build(config(stage, "O3" if stage else "O2")), build(config(stage))
    for _ in range(2):
        train(fp8), train(beside)
    assert_same_bits(flat(runs.masters(beside)), flat(runs.masters(alone)))
    assert not torch.equal(flat(runs.masters(fp8)), flat(runs.masters(alone)))


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_an_engine_without_the_flag_is_stock_to_the_bit(ranks, stage):
    ranks(2).run(_beside_an_fp8_engine, stage)


def _zero_init_with_fp8_matmuls():
    zero = {"memory_efficient_linear": True}
    settings = config(3, "O3", zero=zero, section={"gemm": True, "exclude": "down"})

    def model():
        with runs.deepspeed().zero.Init(config_dict_or_path=settings):
            return runs.Model()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.functional, "linear", nn.functional.linear)  # To put it back afterwards.
        engine = build(settings, model)
        losses = train(engine, 15)
    assert losses[-1] < 0.95 * losses[0]
    assert type(engine.module.up) is msamp.nn.FP8Linear
    assert type(engine.module.down) is type(engine.module.head) is nn.Linear
    reasons = msamp.stats()["deepspeed_weights"]["exact"].keys()
    assert reasons == {"persistent", "one-dimensional", "embedding", "excluded"}
    assert runs.share_sent("weights") < 0.75


def test_a_model_from_zero_init_trains_with_fp8_matmuls(ranks):
    ranks(2).run(_zero_init_with_fp8_matmuls)


def _what_compute_sees(tied):
    def model():
        built = runs.Model()
        if not tied:
            built.head.weight = nn.Parameter(built.embed.weight.detach().clone())
            built.get_output_embeddings = lambda: built.head
        return built

    engine, seen = build(config(3, "O3"), model), {}
    masters = runs.weights(engine)
    for name in ("head", "up"):
        layer = engine.module.get_submodule(name)
        layer.register_forward_pre_hook(
            lambda m, _, name=name: seen.update({name: m.weight.clone()})
        )
    train(engine)
    assert_same_bits(seen["head"], masters["embed.weight" if tied else "head.weight"])
    assert 0.01 < error(seen["up"], masters["up.weight"]) < ONE_ROUNDING


@pytest.mark.parametrize("tied", [True, False])
def test_stage_3_makes_logits_with_an_exact_weight(ranks, tied):
    ranks(2).run(_what_compute_sees, tied)


def _client_optimizer(kind, stage):
    adam = runs.deepspeed().ops.adam
    schedulers = []

    def make(parameters):
        if kind == "AdamW":
            optimizer = torch.optim.AdamW(parameters, lr=1e-3, weight_decay=5.0)
        else:
            # The real class, without the minutes that it takes to compile a kernel O2 never runs.
            optimizer = adam.FusedAdam.__new__(adam.FusedAdam)
            settings = {"bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8}
            torch.optim.Optimizer.__init__(
                optimizer, parameters, settings | {"lr": 1e-3, "weight_decay": 5.0}
            )
            optimizer.adam_w_mode = 1
        schedulers.append(torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5))
        return optimizer

    engine = build(config(stage, "O2"), optimizer=make)
    kind = "AdamW"
    stock = build(config(stage), optimizer=make)
    start = flat(runs.masters(stock))
    for _ in range(3):
        for each, scheduler in zip((engine, stock), schedulers, strict=True):
            train(each)
            scheduler.step()
    assert runs.has_low_bit_state(engine)
    assert engine.get_lr() == [1e-3 / 8]
    assert error(flat(runs.masters(engine)) - start, flat(runs.masters(stock)) - start) < 0.1


@pytest.mark.parametrize(("kind", "stage"), [("AdamW", 1), ("FusedAdam", 2), ("FusedAdam", 3)])
def test_a_clients_adam_becomes_low_bit_and_keeps_its_scheduler(ranks, kind, stage):
    ranks(2).run(_client_optimizer, kind, stage)


def _default_adam():
    plain = {"type": "Adam", "params": {"lr": 1e-3}}
    engine = build(config(2, "O2", zero=OFFLOAD, optimizer=plain))
    train(engine)
    assert runs.has_low_bit_state(engine)
    group = engine.basic_optimizer.param_groups[0]
    assert (group["weight_decay"], group["decoupled_weight_decay"]) == (0, True)
    assert plain == {"type": "Adam", "params": {"lr": 1e-3}}


def test_the_configs_adam_keeps_deepspeeds_defaults(ranks):
    ranks(2).run(_default_adam)


def test_three_ranks_track_the_stock_engine(ranks):
    ranks.close()  # Stage 3 numbers modules per process, so old and new ranks would disagree.
    for stage in (2, 3):
        ranks(3).run(_against_stock, stage, "O3")


def _pipeline(stage, level, dtype):
    pipe = runs.deepspeed().pipe

    def model():
        tied = pipe.TiedLayerSpec("tied", nn.Linear, 96, 96)
        layers = [tied, nn.Linear(96, 75), nn.Linear(75, 96), tied]
        return pipe.PipelineModule(layers, 2, loss_fn=nn.MSELoss(), partition_method="uniform")

    updates = []
    for chosen in (None, level):
        section = {"rounding": "nearest" if stage else "stochastic", "min_numel": 0}
        settings = config(stage, chosen, dtype, section=section, gradient_accumulation_steps=2)
        engine = build(settings | {"gradient_clipping": 0.1}, model)
        start = flat(runs.masters(engine))
        x = runs.normal(6, 32, 96, seed=engine.grid.get_data_parallel_id())
        batches = ((rows, rows.roll(1, -1)) for rows in x.to(next(engine.parameters()).dtype))
        for _ in range(3):
            engine.train_batch(batches)
        updates.append(flat(runs.masters(engine)) - start)
    assert error(updates[1], updates[0]) < 0.2
    assert runs.share_sent("gradients") < 0.55
    assert_replicated(engine.module.tied_modules["tied"].weight)


@pytest.mark.parametrize("case", [(0, "O2", "fp32"), (0, "O2", "bf16"), (1, "O3", "fp32")])
def test_a_pipeline_tracks_the_stock_engine_and_keeps_its_ties(ranks, case):
    ranks(4).run(_pipeline, *case)
