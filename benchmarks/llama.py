"""One decoding step of a Llama under CUDA graphs: `python -m benchmarks.llama 1B 8B`.

Only the linear layers differ between the contestants. All share PyTorch's fused RMSNorm and its attention.
"""

import argparse
import copy
from functools import partial

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

import tl_mma
from examples.llama import random_llama
from tl_mma.runtime.timing import race

CACHED_TOKENS = 1024
GROUP = 128
MAX_DIFFERENCE = 0.1  # of the logits' norm; bf16's roundings alone grow to 0.04 over 32 random layers


class FullCache:
    """Keys and values of `CACHED_TOKENS`, and room for one more."""

    def __init__(self, model, batch):
        config = model.config
        shape = config.num_hidden_layers, 2, batch, config.num_key_value_heads, CACHED_TOKENS + 1, config.head_dim
        self.layers = torch.randn(shape, dtype=model.dtype, device=model.device)

    def update(self, keys, values, layer, *_):
        self.layers[layer, 0, :, :, -1:], self.layers[layer, 1, :, :, -1:] = keys, values
        return self.layers[layer, 0], self.layers[layer, 1]


def attend_to_all(module, q, k, v, mask, scaling, **_):
    return F.scaled_dot_product_attention(q, k, v, scale=scaling, enable_gqa=True).transpose(1, 2), None


def int4_forward(layer):
    """Rounds the weights to 16 levels in place, so that every contestant computes the same logits."""
    groups = layer.weight.unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(-1) / 7
    steps = (groups / scales[..., None]).round_().clamp_(-8, 7)
    groups.copy_(steps * scales[..., None])
    return partial(tl_mma.int4_linear, packed=tl_mma.pack_int4((steps + 8).to(torch.uint8).flatten(1), scales))


def gated_forward(mlp, x):
    return mlp.down_proj(tl_mma.gated_matmul(x, mlp.gate_proj.weight.T, mlp.up_proj.weight.T))


def contestants(size, device="cuda"):
    AttentionInterface.register("attend_to_all", attend_to_all)
    model = random_llama(size, device, attn_implementation="attend_to_all")
    for owner in model.modules():
        for name, norm in owner.named_children():
            if name.endswith("norm"):
                setattr(owner, name, torch.nn.RMSNorm(norm.weight.shape, norm.variance_epsilon).to(norm.weight))
    models = {"PyTorch": model}
    for name in "tl_mma", "gated", "int4":
        models[name] = tl_mma.nn.swap_linears(copy.deepcopy(model, {id(each): each for each in model.parameters()}))
    for layer in models["gated"].model.layers:
        layer.mlp.forward = partial(gated_forward, layer.mlp)
    for layer in models["int4"].modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = int4_forward(layer)
    return models


def decoding_steps(models, batch):
    model = models["PyTorch"]
    tokens = torch.randint(model.config.vocab_size, (batch, 1), device=model.device)
    state = {"past_key_values": FullCache(model, batch), "position_ids": torch.full_like(tokens, CACHED_TOKENS)}
    state["attention_mask"] = tokens.new_ones(batch, 1, 1, 1, dtype=torch.bool)  # in four axes, it is passed through
    return {name: partial(each, tokens, **state) for name, each in models.items()}


def report(size, batch, steps):
    logits = {name: step().logits.float() for name, step in steps.items()}
    times_us = race(steps, [()], estimate_us=2000)
    print(f"{size}, batch {batch}: PyTorch {times_us['PyTorch']:.0f} us")
    for name in list(steps)[1:]:
        difference = (logits[name] - logits["PyTorch"]).norm() / logits["PyTorch"].norm()
        speed = times_us["PyTorch"] / times_us[name]
        print(f"  {name:<8}{times_us[name]:7.0f} us  {speed:.3f} times as fast; logits differ by {difference:.3f}")
        if not difference < MAX_DIFFERENCE:
            raise SystemExit(f"The logits of {name} are wrong.")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama", description=__doc__)
    parser.add_argument("sizes", nargs="+", choices=("1B", "8B"))
    for size in parser.parse_args().sizes:
        models = contestants(size)
        for batch in 1, 16:
            steps = decoding_steps(models, batch)
            with tl_mma.ahead_of_time():
                for step in steps.values():
                    step()
            report(size, batch, steps)


if __name__ == "__main__":
    main()
