"""The "msamp" section of a DeepSpeed config."""

import dataclasses
import difflib
import re
from collections.abc import Mapping
from typing import Any, Literal

import pydantic

from msamp import Recipe

_EXAMPLE = '"msamp": {"enabled": true, "opt_level": "O2"}'
_EXPECTED = {
    "enabled": "true or false",
    "opt_level": '"O1", "O2" or "O3", with the letter O',
    "gradients": "true or false",
    "weights": "true or false",
    "optimizer": "true or false",
    "exp_avg_sq_dtype": '"uint8", "float16" or "float32"',
    "expert_parallel": "true or false",
    "pipeline_parallel": "true or false",
    "use_te": "true or false",
    "gemm": '"auto", true or false',
    "exclude": "a list of module names or patterns",
    "exclude_traffic": "a list of parameter or module names or patterns",
    "format": '"e4m3", "e5m2", "int8", "e2m1" or "int2"',
    "forward_format": 'null, "e4m3", "e5m2", "int8" or "e2m1"',
    "block_size": "a positive whole number, or null for one scale a tensor",
    "rounding": '"nearest" or "stochastic"',
    "min_numel": "a whole number, 0 or more",
    "error_feedback": "false, since error feedback is for DDP and FSDP2 and not for DeepSpeed",
}
_DEFAULT = Recipe()


class Section(pydantic.BaseModel):
    """The section's keys and defaults."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    enabled: bool
    opt_level: Literal["o1", "o2", "o3"] = "o1"
    gradients: bool = True
    weights: bool | None = None
    optimizer: bool | None = None
    exp_avg_sq_dtype: Literal["uint8", "float16", "float32"] | None = None
    expert_parallel: bool = False
    pipeline_parallel: bool = False
    use_te: bool = False
    gemm: Literal["auto"] | bool = "auto"
    exclude: tuple[str, ...] = ()
    exclude_traffic: tuple[str, ...] = ()
    format: str = _DEFAULT.format
    forward_format: str | None = None
    block_size: pydantic.PositiveInt | None = _DEFAULT.block_size
    rounding: Literal["nearest", "stochastic"] = _DEFAULT.rounding  # type: ignore[assignment]
    min_numel: pydantic.NonNegativeInt = _DEFAULT.min_numel
    error_feedback: Literal[False] | None = None

    @pydantic.field_validator(*_EXPECTED.keys() - {"exclude", "exclude_traffic"}, mode="before")
    @classmethod
    def _in_any_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @pydantic.field_validator("exclude", "exclude_traffic", mode="before")
    @classmethod
    def _one_or_none(cls, value: object) -> object:
        return [value] if isinstance(value, str) else () if value is None else value

    @pydantic.field_validator("block_size", "min_numel", mode="before")
    @classmethod
    def _not_a_flag(cls, value: object) -> object:
        if isinstance(value, bool):
            raise ValueError("pydantic would read true as 1")
        return value

    @pydantic.field_validator("format", "forward_format")
    @classmethod
    def _known_to_core(cls, value: Any, field: Any) -> Any:
        Recipe(**{field.field_name: value})
        return value

    @property
    def level(self) -> int:
        return int(self.opt_level[1])

    @property
    def rounds_weights(self) -> bool:
        return self.level == 3 if self.weights is None else self.weights

    @property
    def has_low_bit_adam(self) -> bool:
        return self.level >= 2 if self.optimizer is None else self.optimizer

    @property
    def recipe(self) -> Recipe:
        given = self.model_fields_set & {field.name for field in dataclasses.fields(Recipe)}
        return Recipe(**self.model_dump(include=given))


def read(config: Mapping[str, Any]) -> Section | None:
    """Return the checked section, or None if msamp is off."""
    for key in config:  # DeepSpeed ignores a key that it does not know.
        if key != "msamp" and re.sub(r"[\W_]", "", str(key)).lower() == "msamp":
            raise ValueError(f'the DeepSpeed config has the key {key!r}: spell it "msamp"')
    given = config.get("msamp")
    if given is None or given is False or given == {}:
        return None
    if not isinstance(given, Mapping):
        raise ValueError(f'"msamp" must be a section like {_EXAMPLE}, but got {given!r}')
    try:
        section = Section.model_validate(dict(given))
        _ = section.recipe  # Whether the block size suits the format.
        if section.enabled and section.exp_avg_sq_dtype and not section.has_low_bit_adam:
            raise ValueError('"exp_avg_sq_dtype" needs low-bit Adam: add "optimizer": true')
    except pydantic.ValidationError as error:
        keys = dict.fromkeys(str(problem["loc"][0]) for problem in error.errors())
        problems = "; ".join(_explain(key, given) for key in keys)
    except ValueError as error:
        problems = str(error)
    else:
        return section if section.enabled else None
    raise ValueError(f'in the "msamp" section of the DeepSpeed config, {problems}')


def _explain(key: str, given: Mapping[str, Any]) -> str:
    if key not in _EXPECTED:
        close = difflib.get_close_matches(key.lower(), _EXPECTED, n=1)
        fix = f'did you mean "{close[0]}"?' if close else f"the keys are {', '.join(_EXPECTED)}"
        return f"{key!r} is unknown: {fix}"
    if key not in given:
        return '"enabled" is missing: add "enabled": true, or false to leave msamp off'
    return f'"{key}" must be {_EXPECTED[key]}, but got {given[key]!r}'
