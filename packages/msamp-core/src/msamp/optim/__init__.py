"""Adam, AdamW and Muon with low-bit state."""

from msamp import _aliases
from msamp.optim._adam import DSAdam, LBAdam, LBAdamW, stock_state_dict
from msamp.optim._base import LBOptimizer
from msamp.optim._muon import LBMuon

FSDPAdam = LBAdam
FSDPAdamW = LBAdamWBase = LBAdamW

__all__ = [
    "DSAdam",
    "FSDPAdam",
    "FSDPAdamW",
    "LBAdam",
    "LBAdamW",
    "LBAdamWBase",
    "LBMuon",
    "LBOptimizer",
    "stock_state_dict",
]

_aliases.add_ms_amp_paths(__name__)
