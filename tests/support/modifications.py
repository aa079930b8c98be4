"""What researchers do to a transformer, for any family. Each takes a model and a random generator.

Each returns the name of a module that it changed. With equal generators, it makes the same change to equal models.
"""

import copy
import random

import torch
from torch import nn


def _choose(model, rng, wanted):
    """From the first block of a list, whose every result counts, or from outside the blocks."""
    names = [name for name, module in model.named_modules() if name and wanted(name, module) and _counts(name)]
    name = rng.choice(names)
    return name, model.get_submodule(name)


def _counts(name):
    parts = name.split(".")
    numbered = len(parts) > 1 and parts[1].isdigit() and parts[0].endswith(("blocks", "layers", "refiner"))
    return (not numbered or parts[1] == "0") and "lora" not in name and "base_layer" not in name


def _is_linear(_, module):
    return isinstance(module, nn.Linear)


def _is_attention(_, module):
    return hasattr(module, "set_processor")


def _is_block(name, _):
    return name.count(".") == 1 and name.split(".")[0].endswith(("blocks", "layers"))


def _scaled(output, factor):
    if isinstance(output, tuple):
        return tuple(_scaled(one, factor) for one in output)
    return None if output is None else output * factor


def _halve(module, inputs, output):
    return _scaled(output, 0.5)


def _shift_input(module, inputs):
    return inputs[0] + 0.5, *inputs[1:]


class Damped:
    """An attention processor round the stock one. It counts its calls, which is no change to its function."""

    def __init__(self, stock, factor):
        self.stock, self.factor, self.calls = stock, factor, 0

    def __call__(
        self,
        attn,
        hidden_states,
        *arguments,
        encoder_hidden_states_mask=None,
        image_rotary_emb=None,
        freqs_cis=None,
        **keywords,
    ):
        """diffusers passes on only the keywords that a processor names."""
        self.calls += 1
        named = {"image_rotary_emb": image_rotary_emb, "freqs_cis": freqs_cis}
        named["encoder_hidden_states_mask"] = encoder_hidden_states_mask
        keywords |= {name: value for name, value in named.items() if value is not None}
        return _scaled(self.stock(attn, hidden_states, *arguments, **keywords), self.factor)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Side(nn.Module):
    """As LyCORIS's `apply_to`: it takes a layer's forward, and adds to it."""

    def __init__(self, layer):
        super().__init__()
        self.original = layer.forward
        self.gain = nn.Parameter(torch.full((layer.out_features,), 0.5))
        layer.forward = self.forward

    def forward(self, x):
        return self.original(x) * (1 + self.gain)


def processor(model, rng):
    name, attention = _choose(model, rng, _is_attention)
    attention.set_processor(Damped(attention.processor, 0.5))
    return name


def hook_on_a_linear_layer(model, rng):
    name, layer = _choose(model, rng, _is_linear)
    layer.register_forward_hook(_halve)
    return name


def hook_before_a_linear_layer(model, rng):
    name, layer = _choose(model, rng, _is_linear)
    layer.register_forward_pre_hook(_shift_input)
    return name


def hook_on_attention_or_a_block(model, rng):
    name, module = _choose(model, rng, lambda *named: _is_attention(*named) or _is_block(*named))
    module.register_forward_hook(_halve)
    return name


def appended_layer(model, rng):
    name, layer = _choose(model, rng, lambda name, module: _is_linear(name, module) and name.count(".") > 2)
    added = nn.Linear(layer.out_features, layer.out_features, dtype=layer.weight.dtype)
    added.weight.data = torch.eye(layer.out_features, dtype=layer.weight.dtype).flip(0)
    added.bias.data.zero_()
    model.set_submodule(name, nn.Sequential(layer, added))
    return name


def subclass_of_a_block(model, rng):
    name, block = _choose(model, rng, _is_block)

    class Gated(type(block)):
        def forward(self, *arguments, **keywords):
            return _scaled(super().forward(*arguments, **keywords), self.gate.to(next(self.parameters()).dtype))

    block.__class__ = Gated
    block.gate = nn.Parameter(torch.linspace(0.5, 1.5, 1))
    return name


def subclass_of_a_linear_layer(model, rng):
    name, layer = _choose(model, rng, _is_linear)
    layer.__class__ = Doubling
    return name


def _activations(model):
    """Krea-2 calls its activations as functions, so there one takes the place of a dropout."""
    return nn.SiLU if any(isinstance(module, nn.SiLU) for module in model.modules()) else nn.Dropout


def activation(model, rng):
    name, _ = _choose(model, rng, lambda _, module: isinstance(module, _activations(model)))
    model.set_submodule(name, nn.Tanh())
    return name


def replaced_forward(model, rng):
    name, layer = _choose(model, rng, _is_linear)
    model.side = Side(layer).to(layer.weight.dtype)
    return name


def epsilon(model, rng):
    name, norm = _choose(model, rng, lambda _, module: "eps" in vars(module))
    norm.eps = 0.5
    return name


def repeated_block(model, rng):
    name, block = _choose(model, rng, _is_block)
    blocks = name.partition(".")[0]
    model.get_submodule(blocks).insert(0, copy.deepcopy(block))
    return blocks


ALL = [
    processor,
    hook_on_a_linear_layer,
    hook_before_a_linear_layer,
    hook_on_attention_or_a_block,
    appended_layer,
    subclass_of_a_block,
    subclass_of_a_linear_layer,
    activation,
    replaced_forward,
    epsilon,
    repeated_block,
]


def everything(model):
    """For --patch."""
    rng = random.Random(0)
    for change in (repeated_block, processor, activation, hook_on_attention_or_a_block, subclass_of_a_block):
        change(model, rng)
    for change in (hook_on_a_linear_layer, subclass_of_a_linear_layer, appended_layer, replaced_forward):
        change(model, rng)


def damp_attention(model):
    """For --patch."""
    for module in model.modules():
        if _is_attention("", module):
            module.set_processor(Damped(module.processor, 0.5))


def fuse(model):
    model.fuse_qkv_projections()


def stray_weights(model):
    Side(model.proj_out)


def broken(model):
    raise KeyError("no such layer")


def returning_another(model):
    return nn.Sequential(model)


def read_a_weight(model):
    attention = model.transformer_blocks[0].attn
    attention.register_forward_hook(lambda module, _, output: _scaled(output, module.to_q.weight.mean()))
