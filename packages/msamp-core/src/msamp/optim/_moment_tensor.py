"""Low-bit moments as the tensors that torch's Adam would hold, for code that looks at them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from msamp._kernels import moments
from msamp._kernels.moments import Moment
from msamp._kernels.seeds import random_bits_of

NAMES = ("exp_avg", "exp_avg_sq")


@dataclass(eq=False)
class Moments:
    """One weight's moments, flat and in row-major order. The first is relative to the second."""

    exp_avg: Moment
    exp_avg_sq: Moment
    like: Tensor
    """On the meta device: the shape and the memory layout of this rank's part of the weight."""

    def read(self, name: str) -> Tensor:
        """Return a copy in float32."""
        if name == "exp_avg":
            return self.laid_out(
                moments.read_first(self.exp_avg, self.exp_avg_sq, self.like.numel())
            )
        return self.laid_out(moments.read_second(self.exp_avg_sq, self.like.numel()))

    def write(self, name: str, values: Tensor, random: Tensor | None = None) -> None:
        """Round `values` into the storage that the moment has: to nearest without `random`."""
        first = flat = values.reshape(-1)
        if name == "exp_avg_sq":
            first = moments.read_first(self.exp_avg, self.exp_avg_sq, len(flat))
            moments.write_second(self.exp_avg_sq, flat, random)
        moments.write_first(self.exp_avg, self.exp_avg_sq, first, random)

    def change(self, name: str, values: Tensor) -> None:
        """Write stochastically, so that a slow decay adds up."""
        self.write(name, values, random_bits_of(values))

    def laid_out(self, flat: Tensor) -> Tensor:
        """Return flat values as the weight has its own: sharing their memory, if it can be."""
        shaped = flat.view(self.like.shape)
        if self.like.is_contiguous():
            return shaped
        return torch.empty_like(self.like, dtype=flat.dtype, device=flat.device).copy_(shaped)

    def copied_to(self, device: torch.device) -> "Moments":
        first, second = tree_map_only(
            Tensor, lambda part: part.to(device, copy=True), (self.exp_avg, self.exp_avg_sq)
        )
        return Moments(first, second, self.like)


class MomentTensor(Tensor):
    """A moment, or a view of one, that acts as float32. Each operation decodes it.

    One that writes to it encodes the result. On another device it stays low-bit, and its size in
    bytes is that of its storage.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    moments: Any
    """`Moments`, or Muon's `Momentum`."""
    which: str
    is_whole: bool

    @staticmethod
    def __new__(cls, moments: Any, which: str, view: Tensor | None = None) -> "MomentTensor":
        like, device = moments.like if view is None else view, getattr(moments, which).codes.device
        tensor = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=torch.float32,
            device=device,
        )
        tensor.moments, tensor.which = moments, which
        tensor.is_whole = (like.shape, like.stride()) == (moments.like.shape, moments.like.stride())
        return tensor

    @property
    def _stored(self) -> Moment:
        stored: Moment = getattr(self.moments, self.which)
        return stored

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self._stored if part is not None)

    def element_size(self) -> int:
        return self._stored.codes.element_size()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._stored.codes.untyped_storage()

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.device != self.device or values.shape != self.shape:
            raise _refusal("assign to `.data` from another device or shape")
        self.copy_(values)

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since it is a copy."""
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise _refusal("lend its memory, which holds no float32")

    def __format__(self, specification: str) -> str:
        return format(self.clone(), specification)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"MomentTensor({self.clone()})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, own = kwargs or {}, args[0]
        if func is torch.ops.aten._to_copy.default and _only_moves(own, **kwargs):
            return cls(own.moments.copied_to(kwargs["device"]), own.which, own)
        if torch.Tag.inplace_view in func.tags or func.namespace == "c10d":
            raise _refusal(f"take {func}")  # Neither says in its schema what it changes.
        if func.is_view:
            like = own.moments.like.as_strided(own.shape, own.stride(), own.storage_offset())
            views = func(like, *args[1:], **kwargs)
            if any(view.dtype != torch.float32 for view in tree_leaves(views)):
                raise _refusal("be viewed as another dtype")
            with torch.inference_mode(own.is_inference()):  # A view is of its base's kind.
                return tree_map_only(Tensor, lambda v: cls(own.moments, own.which, v), views)

        decoded: dict[tuple[Moments, str], Tensor] = {}

        def values_of(tensor: MomentTensor) -> Tensor:
            if (key := (tensor.moments, tensor.which)) not in decoded:
                decoded[key] = tensor.moments.read(tensor.which)
            return decoded[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        real_args, real_kwargs = tree_map_only(cls, values_of, (args, kwargs))
        result = func(*real_args, **real_kwargs)
        written = [
            args[index] if index < len(args) else kwargs.get(argument.name)
            for index, argument in enumerate(func._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        changed = {(t.moments, t.which) for t in tree_leaves(written) if isinstance(t, cls)}
        for both, name in sorted(changed, key=lambda key: key[1], reverse=True):
            both.change(name, decoded[both, name])
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result


def _only_moves(tensor: Tensor, device: Any = None, dtype: Any = None, **others: Any) -> bool:
    return device not in (None, tensor.device) and dtype in (None, torch.float32)


def _refusal(action: str) -> RuntimeError:
    return RuntimeError(
        f"a low-bit moment cannot {action}: change a copy from the optimizer's get_moment, and "
        "store it with set_moment"
    )
