"""torch's own collectives, under the names that this torch has for them."""

import torch.distributed as dist

# torch 2.13 renamed both, and warns at the old names.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
