"""What each status means, and its remedy. These name algorithms, of which `core` knows none."""

from probjax_ais.core.status import Status

_RAW_ESTIMATE = "To average Z over many runs, pass throw=False and read result.state.log_evidence."

MESSAGES = {
    Status.OK: "The run succeeded.",
    Status.STEP_CAP: (
        "The step cap was spent before the run reached its end. Raise num_steps, or "
        "continue from the result's state and params."
    ),
    Status.ZERO_WEIGHTS: (
        "Every particle has zero weight (a log density of -inf), so the estimate of Z is 0. "
        "Check the likelihood, or use more particles or a start that covers the target "
        "(for score_guide, its location and scale)."
    ),
    Status.INVALID_DENSITY: (
        "A log density is NaN or +inf at a live particle. Mend the model there; if NaN "
        "stands for zero likelihood, pass on_nan='reject'."
    ),
    Status.OUTSIDE_SUPPORT: (
        "Starting points lie outside the support of the starting density, or on its edge: "
        "their log density is infinite. Draw them from the prior, or from the path at its "
        "first temperature, and within any declared support. If draws round onto the edge, "
        "reparametrise or use float64."
    ),
    Status.INVALID_TEMPERATURE: "A temperature is NaN or infinite. Mend the schedule.",
    Status.STALLED: (
        "The temperature stalled: even the smallest step loses more than target_ess allows. "
        "Use -inf rather than a huge number for zero likelihood, lower target_ess, or use "
        "float64."
    ),
    Status.INVALID_MOVE: (
        "The move took a particle to a point whose log density is not finite, so it does "
        "not keep the target invariant. Make it reject such points."
    ),
    Status.INVALID_GRADIENT: (
        "The gradient of the log density is NaN or infinite at every particle, so it cannot "
        "guide the move. Mend it (both branches of a jnp.where need a finite gradient), or "
        "use random_walk."
    ),
    Status.STUCK: (
        "The move cannot move: it rejects nearly every proposal, or its steps are far too "
        "short. Set step_size and inverse_mass_matrix to suit the target's scales, or tune "
        "them with kernel.default_adaptation(). If they were tuned, raise the temperature more "
        "slowly, as target_ess does, or look for a constraint that no step can keep, and "
        "reparametrise."
    ),
    Status.PRECISION_LOST: (
        "Rounding moves the log density by enough to matter. Use float64, by "
        "jax.config.update('jax_enable_x64', True). If that is so already, take large offsets out "
        "of the data, the parameters and the density."
    ),
    Status.SUPPORT_GREW: (
        "The density has mass where the one before it was zero, which the weights cannot "
        "count. Use a base that is positive wherever the target is, and do not fall to "
        "temperature 0 from a likelihood that has zeros."
    ),
    Status.PRIOR_MISMATCH: (
        "The draws of sample_prior do not follow logprior, or those of a reference do not "
        "follow its logdensity. Make the two describe the same law. Check that the density is a "
        "log, that it is not the likelihood, and that the sampler splits its key for each draw."
    ),
    Status.HEAVY_TAILS: (
        "A few runs carry most of the weight, so no error bar can be trusted: the moves do not "
        "mix, or the runs are too short. Raise max_evaluations, "
        "reparametrise, or pass a better move or reference."
    ),
    Status.ROUTES_DISAGREE: (
        "An earlier round found far more evidence than the last one did, which "
        "must have missed a mode. Raise max_evaluations or num_particles, or pass a reference."
    ),
    Status.UNEXPLORED: (
        "Too few independent runs from the prior reached the posterior that was found, or some "
        "reached a part that the last round did not, so modes may be missing. Raise "
        "max_evaluations, or pass a reference that covers every mode."
    ),
    Status.UNKNOWN_CATEGORY: (
        "A particle has a value outside 0 to num_categories - 1, which its discrete move cannot "
        "reach. Raise num_categories, or recode the values: spins of -1 and 1 as 0 and 1."
    ),
    Status.INVALID_TIMES: (
        "The times do not fall within the noise schedule, start from noise and lie below the "
        "state's time. Mend them, or make them with schedule.times(num_steps)."
    ),
    Status.INVALID_PREDICTION: (
        "The denoised estimate of a live particle is NaN or infinite. Check the model's weights, "
        "and that the schedule and the kind of prediction are those it was trained with."
    ),
    Status.TOO_MANY_MODES: (
        "Most components of score_guide's mixture have a part of the target to themselves, so "
        "other parts may have none. Raise num_components to twice the number of modes or more; "
        "for very many modes, or a thin curved ridge, use infer."
    ),
    Status.OTHER_LIKELIHOOD: (
        "old_loglikelihood does not give the result's log-likelihoods at its draws. Pass the "
        "likelihood, with its data, that the result was last fitted to."
    ),
    Status.OTHER_PRIOR: (
        "logprior is not the prior that the result was fitted with. Pass that one, or call infer "
        "for a new prior."
    ),
    Status.NEW_MODE: (
        "The new likelihood has a mode that the old draws lack, and update could not start "
        "afresh. Call infer with the new likelihood."
    ),
    Status.WEIGHTS_COLLAPSED: (
        "Too few particles carried the weight, so log Z may be off by a nat or more. Use more "
        "particles, or smaller steps: a target_ess for smc, optimize_schedule for ais, more times "
        f"or a better twist for diffusion_smc. {_RAW_ESTIMATE}"
    ),
    Status.POOR_MIXING: (
        "The same few families of particles won step after step, so log Z may be off by a nat or "
        "more. For smc, leave out num_mcmc_steps or raise it, lengthen waste_free, or tune the "
        f"move with kernel.default_adaptation(). Otherwise use more particles. {_RAW_ESTIMATE}"
    ),
    Status.BEYOND_PRIOR: (
        "The posterior reaches so far into a tail of the prior that float64 has no quantiles "
        "there: 8 standard deviations above the middle, for a transform of the unit cube. Widen "
        "the prior, or give it as SciPy distributions, whose tails reach further."
    ),
}
BLAMES_A_PARTICLE = (
    Status.INVALID_DENSITY,
    Status.OUTSIDE_SUPPORT,
    Status.INVALID_MOVE,
    Status.INVALID_PREDICTION,
)
