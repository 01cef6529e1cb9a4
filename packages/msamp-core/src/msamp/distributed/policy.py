"""What every integration shares, for writing another: the rule, the defaults and the seeds."""

from msamp._kernels.seeds import Seeds
from msamp._policy.evaluation import EVAL_MODE, Evaluation
from msamp._policy.exact import suspended
from msamp._policy.on_demand import OnDemand
from msamp._policy.patterns import match
from msamp._policy.roles import heads
from msamp._policy.rule import Decision, announce, decide
from msamp._wire.gate import Exact

__all__ = [
    "EVAL_MODE",
    "Decision",
    "Evaluation",
    "Exact",
    "OnDemand",
    "Seeds",
    "announce",
    "decide",
    "heads",
    "match",
    "suspended",
]
