"""Small helpers on a module's weights."""

from torch import nn


def persist_buffers(root: nn.Module) -> None:
    """Put every buffer in the state dict, so that a model built on the meta device is whole once it is loaded."""
    for module in root.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            module.register_buffer(name, buffer, persistent=True)


def is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())
