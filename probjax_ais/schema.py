"""The names under which the package's classes are stored. docs/formats.md shows this table.

Tags and stored fields are a promise to users, and never change. To rename or move a class or an
attribute, edit its line here. `io` reads this module when it first needs it, and imports a class
only to rebuild one.

An entry is `tag: ("module:Class", "fields")`. A field is written `stored=attribute`, or once if
both are alike. A field that is added to a released type ends in `?`: older files load with None
there. It has a say in recognising a problem only in `DESCRIBED`, and only if the file has it. An
attribute that is not listed loads as None.
"""

# What `save` and checkpoints can hold.
TYPES = {
    # infer
    "inference": (
        "inference.result:Inference",
        "particles loglikelihoods log_evidence log_evidence_stderr unchecked_log_evidence status "
        "plan num_evaluations num_effective_draws nan_share offender model=traits search_reach? "
        "derived?",
    ),
    "model_summary": (
        "inference.result:Traits",
        "supports lacks_gradient prior_draws prior_logdensities? was_widened?",
    ),
    "support": ("densities.supports:Support", "low high kind"),
    "plan": (
        "inference.plan:Plan",
        "posterior prior_mass reference_mass lacks_gradient num_particles bounds?",
    ),
    "ais_batches": ("inference.plan:Round", "proposal=route num_batches"),
    "ais_proposal": ("inference.route:Route", "initial=source schedule num_steps"),
    "initial_distribution": (
        "inference.paths:Source",
        "origin reference=fitted circle_centres=middles",
    ),
    "annealing_schedule": (
        "tempering.schedule:Schedule",
        "temperatures path_lengths=lengths move_params=params num_knots",
    ),
    "adaptive_hmc_params": (
        "moves.adaptive_hmc:AdaptiveHmcParams",
        "step_size inverse_mass_matrix mean duration num_steps",
    ),
    "fitted_reference": (
        "references.fitted:FittedReference",
        "coupling mixture marginals fine_marginals? hierarchy? basis? modes? conditional?",
    ),
    "conditional_gaussian": (
        "references.conditional:Conditional",
        "rows frame marginal means slopes skews scalings pivots turns root inverse_root power "
        "log_peak",
    ),
    "autoregression": ("references.autoregression:Autoregression", "frame coefficients log_peak"),
    "hierarchy": ("references.hierarchy:Hierarchy", "drivers driver_means rates precisions pulls"),
    "basis": ("references.hierarchy:Basis", "gaussian is_used"),
    "gaussian": ("references.student:Gaussian", "mean root inverse_root log_volume"),
    "coupling": (
        "references.coupling:Coupling",
        "drivers driver_means driver_scales centres slopes tilts bends",
    ),
    "student_mixture": (
        "references.mixture:Mixture",
        "components=parts log_weights=log_shares num_components=num_parts",
    ),
    "student": (
        "references.student:Student",
        "mean root inverse_root degrees_of_freedom=degrees log_peak",
    ),
    "sinh_marginals": ("references.marginals:Marginals", "centres widths gaussians"),
    "marginal_gaussians": ("references.marginals:Gaussians", "means scales weights=shares"),
    "pool": ("references.pool:Pool", "points=columns logdensities gradients=scores"),
    # infer without a gradient
    "importance_plan": (
        "inference.importance.plan:ImportancePlan",
        "proposal num_runs floor bounds",
    ),
    "flow_mixture": ("inference.importance.mixture:FlowMixture", "flows weights=shares"),
    "flow": ("inference.importance.flow:Flow", "layers"),
    "affine_layer": ("inference.importance.layers:Affine", "mean matrix"),
    "circular_layer": ("inference.importance.layers:Circles", "indices seams periods"),
    "cube_layer": ("inference.importance.layers:Cube", "indices"),
    "monotone_layer": ("inference.importance.layers:Monotone", "indices knots values"),
    "triangular_layer": (
        "inference.importance.triangular:Triangular",
        "means spreads order limits conditionals",
    ),
    "triangular_row": (
        "inference.importance.triangular:Conditional",
        "slopes terms coefficients rates",
    ),
    "importance_state": (
        "inference.importance.state:State",
        "num_rounds batches window mixture temperature floor effort num_poor derived "
        "num_searches has_searched tested",
    ),
    "importance_window": ("inference.importance.state:Window", "proposals logdensities=logs"),
    "importance_batch": (
        "inference.importance.target:Batch",
        "points logpriors loglikelihoods logproposals",
    ),
    "comparison": (
        "inference.comparison:Comparison",
        "log_bayes_factor log_bayes_factor_stderr probability probability_stderr",
    ),
    "map_carry": ("inference.datasets:_Solved", "num_done results"),
    # run
    "run_result": (
        "core.result:Result",
        "state params adaptor_state trace num_steps_taken status log_evidence log_evidence_stderr",
    ),
    "run_carry": ("core.loop:Carry", "step progress trace=rows"),
    "run_progress": ("core.loop:_Progress", "state params adaptor_state num_steps_taken"),
    # State-space models
    "filter_state": (
        "ssm.state:FilterState",
        "particles log_weights time log_evidence status nan_share bookkeeping",
    ),
    "filter_bookkeeping": (
        "ssm.state:Bookkeeping",
        "theta ess evidence_remainder offender sound_until genealogy",
    ),
    "filter_info": ("ssm.state:FilterInfo", "ess resampled ancestors"),
    "filtering": (
        "ssm.filtering:Filtering",
        "log_likelihood log_likelihood_stderr status failed_at means variances state is_twisted",
    ),
    "twist": ("ssm.twist:Twist", "centre slope precision"),
    "forecast": ("ssm.forecasting:Forecast", "states observations"),
    "series": ("ssm.series:Series", "observations inputs observed"),
    "path_state": ("ssm.chains:PathState", "position path chain"),
    "smc2_state": (
        "ssm.sequential:Smc2State",
        "particles log_weights time log_evidence status nan_share bookkeeping",
    ),
    "smc2_bookkeeping": (
        "ssm.sequential:Bookkeeping",
        "filters level series evidence_remainder offender genealogy",
    ),
    # Samplers
    "sampler_state": (
        "tempering.state:SamplerState",
        "particles log_weights temperature log_evidence status nan_share num_nan_proposals "
        "bookkeeping cache",
    ),
    "sampler_bookkeeping": (
        "tempering.state:Bookkeeping",
        "evidence_remainder has_resampled idle_steps chain_variances offender genealogy?",
    ),
    "sampler_cache": ("tempering.state:Cache", "evaluation anchor"),
    "sampler_info": (
        "tempering.state:SamplerInfo",
        "ess resampled ancestors num_moves acceptance_rate move",
    ),
    "diffusion_state": (
        "diffusion.state:DiffusionState",
        "particles log_weights time log_evidence finished status nan_share bookkeeping",
    ),
    "diffusion_bookkeeping": (
        "diffusion.state:Bookkeeping",
        "log_twist evidence_remainder offender memory denoised? genealogy?",
    ),
    "genealogy": (
        "population.genealogy:Genealogy",
        "ends gains closed_variance independent_variance has_collapsed",
    ),
    "diffusion_info": ("diffusion.state:DiffusionInfo", "ess resampled ancestors"),
    "score_fit": ("diffusion.refitting:Warmup", "frame mixture log_mass num_modes"),
    "shear_map": ("diffusion.frame:Frame", "origin shear"),
    "gaussian_mixture": ("diffusion.mixture:GaussianMixture", "log_shares means scales"),
    "vp_schedule": ("diffusion.schedules:VPNoiseSchedule", "t_min t_max beta_min beta_max"),
    "ve_schedule": ("diffusion.schedules:VENoiseSchedule", "t_min t_max sigma_min sigma_max"),
    "discrete_schedule": ("diffusion.schedules:DiscreteNoiseSchedule", "betas"),
    "noise_level": ("diffusion.schedules:Level", "time signal noise"),
    # Moves
    "chain_state": ("moves.chain:ChainState", "position logdensity evaluation"),
    "position_state": ("moves.custom:PositionState", "position"),
    "evaluation": ("densities.batch:Evaluation", "values gradients"),
    "move_params": ("moves.params:MoveParams", "step_size inverse_mass_matrix half_factors"),
    "pcn_params": (
        "moves.crank_nicolson:PcnParams",
        "step_size inverse_mass_matrix half_factors mean half_shifts",
    ),
    "move_info": ("moves.metropolis:MoveInfo", "acceptance_rate nan_rate"),
    "composed_info": ("moves.composed:ComposedInfo", "acceptance_rate nan_rate parts"),
    "part_info": ("moves.composed:PartInfo", "acceptance_rate move"),
    "hmc": ("moves.hamiltonian:Hamiltonian", "num_integration_steps dense"),
    "mala": ("moves.hamiltonian:Langevin", "dense"),
    "random_walk": ("moves.random_walk:RandomWalk", "dense"),
    "pcn": ("moves.crank_nicolson:CrankNicolson", "degrees_of_freedom"),
    "slice_sampler": ("moves.slice:SliceSampler", "dense"),
    "discrete_gibbs": ("moves.site_by_site:Gibbs", "num_categories"),
    "discrete_metropolis": ("moves.site_by_site:SiteMetropolis", "num_categories"),
    "integer_walk": ("moves.site_by_site:IntegerWalk", ""),
    "locally_balanced": ("moves.locally_balanced:LocallyBalanced", "num_categories use_gradient"),
    "cycle": ("moves.cycle:Cycle", "moves=parts"),
    "blocks": ("moves.blocks:Blocks", "moves=parts blocks"),
    "block": ("population.block:Block", "names"),
    # Other results
    "bounds": ("annealing.bounds:Bounds", "lower upper lower_stderr upper_stderr status"),
    "optimized_schedule": ("annealing.optimize:OptimizedSchedule", "temperatures length status"),
    "terminal_estimate": ("annealing.terminal:TerminalEstimate", "mean standard_error state"),
    "population_diagnostics": (
        "diagnostics.population:PopulationDiagnostics",
        "ess max_weight num_distinct num_ancestors",
    ),
    "replicate_summary": ("diagnostics.replicates:ReplicateSummary", "mean standard_error"),
    "tail_diagnostics": (
        "diagnostics.tails:TailDiagnostics",
        "pareto_k ess log_weight_variance is_reliable",
    ),
    "annealing": (
        "gradients.annealing:Annealing",
        "mean log_scale log_gaps log_step_sizes persistence",
    ),
    "weighted_draws": ("gradients.lower_bound:WeightedDraws", "particles log_weights"),
    "tuned_annealing": ("gradients.tuning:Tuned", "annealing bounds"),
    "reranking": (
        "reranking.certificate:Reranking",
        "log_partition log_partition_stderr probabilities best certified prediction lower_bounds "
        "mean_log_weight_gaps ess statuses num_temperatures",
    ),
    "invariance_report": ("testing:InvarianceReport", "largest_drift limit moved_share num_chains"),
}

# What holds code, and so is only described, to recognise a checkpoint's problem. An attribute may
# be a dotted path. Those that change no result, such as `batch_size`, are left out.
_RESAMPLING = "resampling=selection.scheme resampling_threshold=selection.threshold"
_GUIDE = "predict log_potential schedule shape use_gradient variance multistep?"
DESCRIBED = {
    "sampler": (
        "tempering.kernel:Sampler",
        f"path {_RESAMPLING} move=mutation.move num_mcmc_steps=mutation.num_moves "
        "waste_free=mutation.keep_all target_correlation=mutation.patience.target_correlation "
        "max_mcmc_steps=mutation.patience.max_moves until_mixed=mutation.until_mixed? "
        "target_ess final_temperature reject_nan",
    ),
    "posterior_path": ("densities.posterior:PosteriorPath", "logprior loglikelihood"),
    "geometric_path": ("densities.paths:GeometricPath", "logbase logtarget"),
    "particle_filter": ("ssm.kernel:ParticleFilter", f"model proposal lookahead {_RESAMPLING}"),
    "smc2": ("ssm.sequential:Smc2", "model logprior num_mcmc_steps"),
    "chain": ("moves.chain:Chain", "move target"),
    "custom_chain": ("moves.custom:CustomChain", "move target"),
    "custom_move": ("moves.custom:CustomMove", "fn params adaptor any_path"),
    "blackjax_chain": ("interop.blackjax_move:BlackjaxChain", "move target"),
    "blackjax_move": (
        "interop.blackjax_move:_Recipe",
        "algorithm=module tuned parameters=others counts target_acceptance",
    ),
    "diffusion_sampler": (
        "diffusion.sampler:DiffusionSampler",
        f"guide times {_RESAMPLING} reject_nan",
    ),
    "guide": ("diffusion.guide:Guide", _GUIDE),
    "diffusion_guide": ("diffusion.model_guide:ModelGuide", f"{_GUIDE} weights soften"),
    "score_guide": (
        "diffusion.score:ScoreGuide",
        "log_target schedule location scale shape num_inner num_components num_warmup_rounds",
    ),
    "diffusion_model": (
        "diffusion.model:DiffusionModel",
        "network schedule shape predicts params batched clip variance multistep?",
    ),
    "reference": ("densities.unconstrained:Reference", "logdensity sample"),
    "adaptor": ("core.contract:Adaptor", "init update finalize"),
    "particle_adaptor": ("adaptation.metric:_fit_population", ""),
    "default_particle_adaptor": ("adaptation.metric:_fit_if_population", ""),
    "systematic": ("population.resampling:systematic", ""),
    "stratified": ("population.resampling:stratified", ""),
    "residual": ("population.resampling:residual", ""),
    "multinomial": ("population.resampling:multinomial", ""),
}

# Each of these is described as the one attribute that it wraps.
WRAPPERS = {
    "densities.paths:FunctionPath": "function",
    "moves.mapped:MappedMove": "move",
    "diffusion.schedules:_Own": "code",
    "interop.numpyro_model:NumPyroModel": "program",
    "moves.composed:_Tuner": "adaptors",
    "interop.blackjax_move:BlackjaxMove": "move",
}
