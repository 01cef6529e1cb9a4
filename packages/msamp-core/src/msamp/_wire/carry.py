"""What a reduction of gradients takes along from earlier calls, as steps before and after it."""

from dataclasses import dataclass, field

from torch import Tensor

from msamp._wire.running_sums import Agreement


@dataclass
class Carry:
    """Both steps run in the call's turn, on a GPU in stream order."""

    buffer: Tensor
    agreement: Agreement | None
    factor: Tensor | None
    """What to multiply the average by."""
    running_sums: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Gradients, each with the part of it that all ranks share, and which is not to be rounded."""

    def before(self) -> None:
        """With running sums, it may wait for other ranks."""
        if self.running_sums and self.agreement:
            self.agreement.check()
        for gradient, running_sum in self.running_sums:
            gradient.sub_(running_sum)

    def after(self) -> None:
        if self.factor is not None:
            self.buffer.mul_(self.factor)
        for gradient, running_sum in self.running_sums:
            gradient.add_(running_sum)
