"""The U-Net of `google/ddpm-cifar10-32`, in JAX. Images have shape (batch, 32, 32, 3)."""

import itertools

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

NAME = "google/ddpm-cifar10-32"


def load_weights():
    """Download the weights, and nest them by the parts of their names."""
    tree = {}
    for name, array in load_file(
        hf_hub_download(NAME, "diffusion_pytorch_model.safetensors")
    ).items():
        *path, leaf = name.split(".")
        node = tree
        for part in path:
            node = node.setdefault(part, {})
        # PyTorch stores (outputs, inputs, height, width).
        node[leaf] = jnp.asarray(array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T)
    return tree


def dense(layer, x):
    return x @ layer["weight"] + layer["bias"]


def convolve(layer, x, stride=1):
    layout = "NHWC", "HWIO", "NHWC"
    y = jax.lax.conv_general_dilated(
        x, layer["weight"], (stride, stride), "SAME", dimension_numbers=layout
    )
    return y + layer["bias"]


def group_norm(layer, x):
    groups = x.reshape(len(x), -1, 32, x.shape[-1] // 32)
    groups = jax.nn.standardize(groups, axis=(1, 3), epsilon=1e-6)
    return groups.reshape(x.shape) * layer["weight"] + layer["bias"]


def residual(layer, x, time):
    y = convolve(layer["conv1"], jax.nn.silu(group_norm(layer["norm1"], x)))
    y += dense(layer["time_emb_proj"], jax.nn.silu(time))[:, None, None]
    y = convolve(layer["conv2"], jax.nn.silu(group_norm(layer["norm2"], y)))
    return y + (convolve(layer["conv_shortcut"], x) if "conv_shortcut" in layer else x)


def attend(layer, x):
    tokens = group_norm(layer["group_norm"], x).reshape(len(x), -1, 1, x.shape[-1])
    parts = (dense(layer[name], tokens) for name in ("query", "key", "value"))
    return x + dense(layer["proj_attn"], jax.nn.dot_product_attention(*parts)).reshape(x.shape)


def in_order(block, name):
    return [layer for _, layer in sorted(block.get(name, {}).items())]


def layers(block):
    """Pair each residual layer with the attention that follows it, or None."""
    return itertools.zip_longest(in_order(block, "resnets"), in_order(block, "attentions"))


def unet(weights, images, times):
    """Predict the noise in `images`, at whole `times` of shape (batch,)."""
    angles = times[:, None] * jnp.geomspace(1.0, 1e-4, 64)
    time = dense(
        weights["time_embedding"]["linear_1"], jnp.hstack([jnp.sin(angles), jnp.cos(angles)])
    )
    time = dense(weights["time_embedding"]["linear_2"], jax.nn.silu(time))

    def apply(pair, x):
        x = residual(pair[0], x, time)
        return x if pair[1] is None else attend(pair[1], x)

    skips = [convolve(weights["conv_in"], images)]
    for block in in_order(weights, "down_blocks"):
        for pair in layers(block):
            skips.append(apply(pair, skips[-1]))
        for layer in in_order(block, "downsamplers"):
            skips.append(convolve(layer["conv"], skips[-1], stride=2))
    x = skips[-1]
    for pair in layers(weights["mid_block"]):
        x = apply(pair, x)
    for block in in_order(weights, "up_blocks"):
        for pair in layers(block):
            x = apply(pair, jnp.concatenate([x, skips.pop()], axis=-1))
        for layer in in_order(block, "upsamplers"):
            x = convolve(layer["conv"], x.repeat(2, axis=1).repeat(2, axis=2))
    return convolve(weights["conv_out"], jax.nn.silu(group_norm(weights["conv_norm_out"], x)))
