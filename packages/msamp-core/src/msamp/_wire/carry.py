"""What an all-reduce of gradients takes along from earlier calls, as steps before and after it."""

from dataclasses import dataclass, field

from torch import Tensor

from msamp._wire.feedback import Residuals
from msamp._wire.running_sums import Agreement


@dataclass
class Carry:
    """Both steps run in the call's turn, on a GPU in stream order."""

    buffer: Tensor
    agreement: Agreement | None
    feedback: Residuals | None
    factor: Tensor | None
    """What to multiply the average by."""
    running_sums: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Gradients, each with the part of it that all ranks share, and which is not to be rounded."""
    fed: dict[int, Tensor] = field(default_factory=dict)
    """The gradients that get their residual, by its index."""
    residuals: dict[int, Tensor] = field(default_factory=dict)
    """By a span's place in the call: where to add what this rank's roundings lose."""

    def before(self) -> None:
        """With running sums, it may wait for other ranks."""
        if self.running_sums and self.agreement:
            self.agreement.check()
        for gradient, running_sum in self.running_sums:
            gradient.sub_(running_sum)
        for index, gradient in self.fed.items():
            self.feedback.feed(index, gradient)  # type: ignore[union-attr]

    def after(self) -> None:
        if self.feedback and self.buffer.is_floating_point():
            self.feedback.observe(self.buffer, self.fed)
        if self.factor is not None:
            self.buffer.mul_(self.factor)
        for gradient, running_sum in self.running_sums:
            gradient.add_(running_sum)
