"""The sampler that bilby finds by the name "probjax_ais"."""

import os
import shutil
from typing import Any, ClassVar

import jax
import numpy as np
from bilby.core.sampler.base_sampler import NestedSampler
from bilby.core.utils import random

from probjax_ais.inference.api import infer
from probjax_ais.interop.numpy_model import from_numpy


class Probjax_ais(NestedSampler):  # bilby names the sampler after its class.
    """For `bilby.run_sampler(..., sampler="probjax_ais")`.

    It takes `npool`, `pool` and `seed`; `check_point` and `resume`; and the options of `infer`
    that `default_kwargs` lists.
    """

    sampler_name, sampling_seed_key = "probjax_ais", "seed"
    default_kwargs: ClassVar[dict[str, Any]] = {
        "tolerance": 0.05,
        "max_evaluations": 1e8,
        "num_draws": 1000,
        "num_particles": 512,
        "on_nan": "raise",
        "progress": None,
        "seed": None,
        "pool": None,
        "check_point": True,
        "resume": True,
    }

    def run_sampler(self) -> Any:
        """Fill and return bilby's result."""
        options = dict(self.kwargs)
        pool = options.pop("pool") or (self.npool if (self.npool or 1) > 1 else None)
        self.result.sampler_kwargs = dict(options)  # A pool cannot be saved.
        names = self.search_parameter_keys
        periodic = [i for i, name in enumerate(names) if self.priors[name].boundary == "periodic"]
        model = from_numpy(
            self.log_likelihood, self.prior_transform, self.ndim, pool=pool, periodic=periodic
        )
        seed, folder = self._seed_and_folder(*map(options.pop, ("seed", "check_point", "resume")))
        found = infer(jax.random.key(seed), *model, **options, checkpoint=folder)
        # Constraints cut the prior, which bilby then normalises again.
        normaliser = np.log(self.priors.normalize_constraint_factor(tuple(names)))
        self.result.samples = model.constrain(found.particles)
        self.result.log_likelihood_evaluations = found.loglikelihoods
        self.result.log_evidence = float(found.log_evidence + normaliser)
        self.result.log_evidence_err = float(found.log_evidence_stderr)
        self.result.num_likelihood_evaluations = int(found.num_evaluations)
        return self.result

    def _seed_and_folder(self, seed: int | None, saves: bool, resumes: bool) -> tuple[int, Any]:
        """A job that was given no seed notes the one that it drew, so that it can resume."""
        drawn = int(random.rng.integers(2**31)) if seed is None else seed
        if not saves:
            return drawn, None
        folder = self.get_expected_outputs(self.outdir, self.label)[1][0]
        if not resumes and os.path.isdir(folder):
            shutil.rmtree(folder)
        os.makedirs(folder, exist_ok=True)
        note = os.path.join(folder, "seed.txt")
        if not os.path.exists(note):
            np.savetxt(note, [drawn], "%d")
        return int(np.loadtxt(note, np.int64)) if seed is None else seed, folder
