"""Low-rank adaptation (LoRA) of a frozen encoder, through peft."""

import re

from torch import nn

from brainsweep.config.methods.base import LoraSettings
from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_suggestion

# Matches the names of the patch embedding and of the attention's layers, in all the supported encoders.
DEFAULT_TARGET_PATTERN = re.compile(r"(^|\.)(embed|qkv|mix|[qkvo]_proj)$|patch_embed|att(n|ention)\.|to_(qkv|out)")
ADAPTABLE_LAYER_TYPES = (nn.Linear, nn.Conv2d, nn.Conv3d)


def add_adapters(module: nn.Module, settings: LoraSettings | None) -> None:
    """Freeze a module, and add trainable float32 adapters to it in place.

    The adapters are initialised so that they do not change the module's output.

    If adapters are added, `module` is also put in evaluation mode.

    Parameters
    ----------
    module
        The encoder.
    settings
        The adapters' settings. With None, the module is only frozen.

    Raises
    ------
    UserError
        If `settings.targets` names a layer that the module lacks.
    """
    module.requires_grad_(False)
    if settings is None:
        return
    import peft  # importing it takes several seconds, which jobs with a frozen encoder should not pay

    target_names = _select_target_layers(module, settings)
    config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=target_names)
    peft.inject_adapter_in_model(config, module)
    for parameter in module.parameters():
        if parameter.requires_grad:  # peft copies a layer's bfloat16, in which small updates would round to zero
            parameter.data = parameter.data.float()
    module.eval()


def _select_target_layers(module: nn.Module, settings: LoraSettings) -> list[str]:
    """Return the layers to adapt: the user's, else the patch embedding and the attention, else all adaptable ones."""
    layer_names = [
        name
        for name, layer in module.named_modules()
        if isinstance(layer, ADAPTABLE_LAYER_TYPES) and getattr(layer, "groups", 1) == 1
    ]
    for target in settings.targets:
        if not any(f".{name}".endswith(f".{target}") for name in layer_names):
            short_names = sorted({name.rpartition(".")[2] for name in layer_names})
            suggestion = format_suggestion(target, short_names)
            raise UserError(f"`lora: targets` lists '{target}', which the encoder lacks. {suggestion}")
    if settings.targets:
        return settings.targets
    default_names = [name for name in layer_names if DEFAULT_TARGET_PATTERN.search(name)]
    return default_names or layer_names
