"""Fill in hidden pixels by steering a pretrained model of small photographs. Takes minutes."""

import argparse

import jax
import jax.numpy as jnp
from ddpm_unet import load_weights, unet
from jax.tree_util import Partial
from matplotlib.figure import Figure

import probjax_ais as pa

PIXEL_NOISE = 0.05
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--particles", type=int, default=4)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--fills", type=int, default=2, help="independent runs for each image")
parser.add_argument("--plot", default="inpainting.png")
options = parser.parse_args()

schedule = pa.DiscreteNoiseSchedule.linear()
model = pa.neural.DiffusionModel(unet, schedule, (32, 32, 3), batched=True, clip=1.0)
weights = load_weights()


def loglikelihood(image, is_seen, x):
    return -jnp.sum(is_seen * (x - image) ** 2) / (2 * PIXEL_NOISE**2)


def sample(key, image, is_seen):
    """The image and the mask are data, so all calls share one compiled program."""
    guide = pa.neural.diffusion_guide(model, Partial(loglikelihood, image, is_seen))
    sampler = pa.diffusion_smc(guide, schedule.times(options.steps))
    state = sampler.init(key, options.particles)
    # So few particles give pictures, but collapsed weights and no usable log Z.
    result = pa.run(key, sampler, state, weights, options.steps, collect="resampled", throw=False)
    assert result.state.finished, sampler.explain(result.state)
    print(f"Resampled in {result.trace['resampled'].sum()} steps", flush=True)
    return result.state


rows, columns = jnp.mgrid[:32, :32]
masks = [(columns < 16)[..., None], ((abs(rows - 15.5) > 8) | (abs(columns - 15.5) > 8))[..., None]]
keys = iter(jax.random.split(jax.random.key(0), 1 + len(masks) * options.fills))
# With no pixel seen, these are the model's own images.
originals = sample(next(keys), jnp.zeros((32, 32, 3)), jnp.zeros_like(masks[0])).particles

figure = Figure(figsize=(1.6 * (2 + options.fills), 1.8 * len(masks)), layout="constrained")
grid = figure.subplots(len(masks), 2 + options.fills)
for row, image, is_seen in zip(grid, originals, masks, strict=False):
    pictures = {"Original": image, "Seen": jnp.where(is_seen, image, 0)}
    for index in range(options.fills):
        key = next(keys)
        state = sample(key, image, is_seen)
        fill = state.particles[pa.resampling.systematic(key, state.log_weights, 1)[0]]
        print(
            f"Error on the seen pixels: {jnp.mean((fill - image) ** 2, where=is_seen) ** 0.5:.3f}"
        )
        pictures[f"Fill {index + 1}"] = fill
    for axes, (title, picture) in zip(row, pictures.items(), strict=True):
        axes.imshow(jnp.clip((picture + 1) / 2, 0, 1))
        axes.set(title=title, xticks=[], yticks=[])
figure.savefig(options.plot, metadata={"Software": None})
