"""What a model's modules are for, as far as their classes, names and places tell.

Classes are known by name, so that those of Megatron, DeepSpeed and Hugging Face count too.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

_HEAD_NAMES = {"lm_head", "head", "classifier", "score", "qa_outputs", "output_layer"}
_WRAPPERS = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module under each of its names, without the parts that torch's wrappers add."""
    for name, module in model.named_modules(remove_duplicate=False):
        yield ".".join(part for part in name.split(".") if part not in _WRAPPERS), module


def is_a(module: nn.Module, *words: str) -> bool:
    """Return whether the name of its class, or of a base class, has one of the words."""
    return any(word in kind.__name__ for kind in type(module).__mro__ for word in words)


def is_linear(module: nn.Module) -> bool:
    return is_a(module, "Linear", "Conv1D")  # The second is Hugging Face's, not nn.Conv1d.


def is_embedding(module: nn.Module) -> bool:
    return is_a(module, "Embedding")


def _declared_heads(model: nn.Module) -> set[nn.Module]:
    """Return the output heads that the model declares or names, with all that is in them."""
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    heads = [getter() for getter in getters if getter is not None]
    heads += [m for name, m in named_modules(model) if name.rpartition(".")[2] in _HEAD_NAMES]
    return {inner for head in heads if isinstance(head, nn.Module) for inner in head.modules()}


def heads(model: nn.Module) -> set[nn.Module]:
    """Return the layers that make the model's output. FP8 matmuls and weight gathers skip them.

    They are the declared heads, those tied to an embedding, and outside the repeated blocks what
    has a head's name or a vocabulary's width. Failing those it is the last linear layer, unless the
    model looks like a part of one: with no embedding, and an output as wide as its input.
    """
    modules: list[Any] = list(model.modules())
    linears = list(filter(is_linear, modules))
    in_blocks = {inner for block in _blocks(model) for inner in block.modules()}
    vocabularies = {m.num_embeddings for m in modules if hasattr(m, "num_embeddings")}
    tables = {p for m in modules if isinstance(m, nn.Embedding) for p in m.parameters()}
    wide = {layer for layer in linears if _width(layer) in vocabularies}
    found = _declared_heads(model) | (wide - in_blocks)
    found |= {layer for layer in linears if not tables.isdisjoint(layer.parameters())}
    for name, module in named_modules(model):
        if name.endswith(("_head", "heads", "classifier")) and module not in in_blocks:
            found.update(module.modules())
    if found or not linears:
        return found
    last = [m for m in linears if m not in in_blocks or (m is linears[-1] and m in wide)][-1:]
    if any(is_a(module, "Embedding", "ConvNd") for module in modules):
        return set(last)
    is_whole = len(linears) > 1 and getattr(linears[0], "in_features", None) != _width(linears[-1])
    return {linears[-1]}.intersection(last if is_whole else ())


def first_layer(model: nn.Module) -> nn.Module | None:
    """Return the layer that takes raw features, whose sizes can be far apart. Tokens have none."""
    layers = (m for m in model.modules() if is_embedding(m) or is_linear(m) or is_a(m, "ConvNd"))
    first = next(layers, None)
    in_blocks = (inner for block in _blocks(model) for inner in block.modules())
    return None if first is None or is_embedding(first) or first in in_blocks else first


def routers(model: nn.Module) -> set[nn.Module]:
    """Return what chooses a token's experts. A "gate" without experts beside it is an MLP's."""
    found = [module for module in model.modules() if is_a(module, "Router", "TopKGate")]
    for parent in model.modules():
        names = [*parent._modules, *parent._parameters]
        mixes = is_a(parent, "MoE", "Moe") or any("expert" in name for name in names)
        found += [
            child
            for name, child in parent.named_children()
            if "router" in name or (mixes and name.endswith(("gate", "gating", "gating_network")))
        ]
    return {inner for router in found for inner in router.modules()}


def _width(layer: nn.Module) -> object:
    return getattr(layer, "out_features", None) or getattr(layer, "output_size", None)


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    for stack in model.modules():
        if isinstance(stack, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            kinds = Counter(map(_kind, stack.children()))
            repeats = isinstance(stack, nn.ModuleList)
            yield from (
                m for m in stack.children() if m._modules and (repeats or kinds[_kind(m)] > 1)
            )


def _kind(module: nn.Module) -> type:
    """Return its class, or for one of torch's wrappers the class of what it wraps."""
    inner = [child for name, child in module.named_children() if name in _WRAPPERS]
    return _kind(inner[0]) if inner else type(module)
