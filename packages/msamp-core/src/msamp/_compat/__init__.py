"""MS-AMP's `DistOp` and `TensorDist`, and what only they need."""
