"""`deepspeed.initialize`, followed by what the config's "msamp" section asks for."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any

import deepspeed
from torch import nn

from msamp.distributed import policy
from msamp.nn import LinearReplacer
from msamp_deepspeed import (
    _activations,
    _adam,
    _config,
    _exact_weights,
    _flat_weights,
    _gradients,
    _internals,
    _moments,
    _refusals,
    _sharded_weights,
)
from msamp_deepspeed._reducer import Decisions, GradientReducer

_logger = logging.getLogger("msamp.deepspeed")
_logger.setLevel(_logger.level or logging.INFO)


def initialize(*args: Any, **kwargs: Any) -> Any:
    """`deepspeed.initialize`, which also reads the config's "msamp" section.

    It takes the same arguments and returns the same four values, with or without the start-up hook.
    """
    stock = getattr(deepspeed.initialize, "_msamp_stock", deepspeed.initialize)
    return initialize_with(stock, args, kwargs)


vars(initialize)["__signature__"] = inspect.signature(deepspeed.initialize)


def initialize_with(stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Check the config, build the engine with `stock`, and switch msamp on for that engine."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    given = call.arguments
    model, source = given.get("model"), _config_source(given)
    config = {} if source is None else _internals.load_config(source)
    section = _config.read(config)
    if not isinstance(model, nn.Module):
        return stock(*args, **kwargs)  # DeepSpeed says what is wrong.
    changed, decisions = source, {}
    if section is not None:
        _internals.check()
        trains = given.get("optimizer") is not None or bool(config.get("optimizer"))
        stage = int(_refusals.check(config, section, trains).stage)
        if section.has_low_bit_adam:
            _adam.check(given.get("optimizer"), config)
            if given.get("optimizer") is None:
                changed = _adam.without_compiling(config, stage)
        staged = isinstance(model, deepspeed.PipelineModule)  # A stage has only some of the names.
        if not staged:
            policy.match(model, section.exclude, "exclude")
        decisions = policy.decide(
            model, section.recipe, exclude_traffic=section.exclude_traffic, partial=staged
        )
    for parameter in model.parameters():
        _sharded_weights.release(parameter)  # From an earlier engine on the same model.
    with _config_replaced(given, source, changed):
        result = stock(*call.args, **call.kwargs)
    if section is None:
        policy.announce(model, None)
    else:
        _enable(result[0], section, _amended(result[0], section, decisions))
    return result


def _config_source(given: dict[str, Any]) -> Any:
    """Return the config from wherever `deepspeed.initialize` accepts one."""
    flags = (
        getattr(given.get("args"), f"{name}_config", None) for name in ("deepspeed", "deepscale")
    )
    sources = (given.get("config"), given.get("config_params"), *flags)
    return next((source for source in sources if source is not None), None)


@contextlib.contextmanager
def _config_replaced(given: dict[str, Any], source: Any, config: Any) -> Iterator[None]:
    """Put `config` in the argument that has `source`. The caller's `args` get theirs back."""
    with contextlib.ExitStack() as undo:
        if config is not source:
            for name in ("config", "config_params"):
                if given.get(name) is source:
                    given[name] = config
            if getattr(given.get("args"), "deepspeed_config", None) is source:
                given["args"].deepspeed_config = config
                undo.callback(setattr, given["args"], "deepspeed_config", source)
        yield


def _amended(engine: Any, section: _config.Section, decisions: Decisions) -> Decisions:
    """Add DeepSpeed's own reasons. It may also have replaced parameters, as AutoTP does."""
    stage = int(engine.zero_optimization_stage())
    if set(engine.module.parameters()) != decisions.keys():
        patterns = section.exclude_traffic
        decisions = policy.decide(
            engine.module, section.recipe, exclude_traffic=patterns, partial=True
        )

    named = policy.match(engine.module, section.exclude, "exclude", "ignore").modules
    exact = policy.Decision("excluded", "excluded")
    decisions = decisions | {p: exact for module in named for p in module.parameters()}

    def weight(parameter: Any, by_the_rule: str | None) -> str | None:
        if not stage:
            return "replicated"
        if not section.rounds_weights:
            return "weights=False" if section.weights is False else f"opt_level O{section.level}"
        return "persistent" if stage == 3 and parameter.ds_persist else by_the_rule

    return {
        p: policy.Decision(
            weight(p, each.weight), each.gradient if section.gradients else "gradients=False"
        )
        for p, each in decisions.items()
    }


def _enable(engine: Any, section: _config.Section, decisions: Decisions) -> None:
    optimizer, stage = engine.optimizer, int(engine.zero_optimization_stage())
    _internals.check_optimizer(optimizer)
    steps = engine.basic_optimizer is not None
    reducer = GradientReducer(engine, section.recipe, decisions)
    format, forward = section.recipe.format, section.recipe.for_forward().format
    parts = [f"gradients as {format}" if section.gradients else "exact gradients"]

    if section.has_low_bit_adam and steps:
        _adam.convert(engine.basic_optimizer, section.exp_avg_sq_dtype)
        _moments.expose(engine)
        parts.append("low-bit Adam state")
    if section.gradients:
        _gradients.enable(engine, reducer)
    if section.rounds_weights and stage == 3:
        _sharded_weights.enable(engine, section.recipe, decisions)
        parts.append(f"weights as {forward} where msamp.decisions(model) says so")
    elif section.rounds_weights and stage:
        _flat_weights.gather_differences(engine, reducer)
        parts.append(f"weights as {format} differences where msamp.decisions(model) says so")
    rounds = section.gradients or section.rounds_weights or section.has_low_bit_adam
    if rounds and steps and _internals.is_flat(optimizer):
        _flat_weights.keep_ties(engine)
    if section.expert_parallel:
        found = _activations.enable_experts(engine.module, section.recipe)
        parts.append(f"experts' tokens as {forward}" if found else "no experts on other ranks")
    if section.pipeline_parallel:
        found = _activations.enable_pipeline(engine, section.recipe)
        parts.append(
            f"activations between stages as {forward}" if found else "no other pipeline stage"
        )
    if section.gemm is not False:
        LinearReplacer.replace(
            engine.module, gemm=section.gemm, exclude=_excluder(engine.module, section)
        )
        when = " under torch.compile, if the device has them" if section.gemm == "auto" else ""
        parts.append(f"FP8 matmuls{when}")
    if section.rounds_weights and stage in (1, 2):
        _exact_weights.show_on_demand(engine)
    policy.announce(engine.module, decisions)

    def load_checkpoint(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        reducer.restart()
        return stock(*args, **kwargs)

    _internals.wrap(engine, "load_checkpoint", load_checkpoint)
    if engine.global_rank == 0:
        if not _logger.hasHandlers():
            _logger.addHandler(logging.StreamHandler())
        _logger.info("msamp O%d, ZeRO stage %d: %s", section.level, stage, "; ".join(parts))


def _excluder(model: nn.Module, section: _config.Section) -> Callable[[str, nn.Module], bool]:
    named = policy.match(model, section.exclude, "exclude", "ignore").modules

    def excluded(name: str, module: nn.Module) -> bool:
        packages = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
        return module in named or (section.use_te and "transformer_engine" in packages)

    return excluded
