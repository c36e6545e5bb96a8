"""Does the example's U-Net compute what that of diffusers does? Needs torch and diffusers."""

import jax
import numpy as np
import torch
from diffusers import DDPMScheduler, UNet2DModel

import probjax_ais as pa
from docs.examples.ddpm_unet import NAME, load_weights, unet


def main() -> None:
    images = np.random.default_rng(0).normal(size=(4, 32, 32, 3)).astype(np.float32)
    times = np.array([0, 17, 500, 999])
    ours = np.asarray(jax.jit(unet)(load_weights(), images, times))
    with torch.no_grad():
        inputs = torch.tensor(images).permute(0, 3, 1, 2), torch.tensor(times)
        theirs = UNet2DModel.from_pretrained(NAME)(*inputs).sample.permute(0, 2, 3, 1).numpy()
    print(
        f"Largest difference: {abs(ours - theirs).max():.1e}, in outputs of size {theirs.std():.1f}"
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-3)

    schedules = pa.DiscreteNoiseSchedule
    pairs = [
        (schedules.linear(), DDPMScheduler.from_pretrained(NAME)),
        (schedules.scaled_linear(), DDPMScheduler(1000, 0.00085, 0.012, "scaled_linear")),
        (schedules.cosine(), DDPMScheduler(beta_schedule="squaredcos_cap_v2")),
    ]
    for schedule, scheduler in pairs:
        signal, _ = schedule.scales(np.arange(1000))
        np.testing.assert_allclose(signal**2, scheduler.alphas_cumprod, rtol=1e-4)
    print("The three discrete schedules agree.")


if __name__ == "__main__":
    main()
