"""Adam and AdamW with low-bit moments."""

from msamp.optim._adam import DSAdam, LBAdam, LBAdamW

FSDPAdam = LBAdam
FSDPAdamW = LBAdamW

__all__ = ["DSAdam", "FSDPAdam", "FSDPAdamW", "LBAdam", "LBAdamW"]
