"""The tag and stored fields that each class and field of format 1 has in format 2."""

from typing import Any

from probjax_ais.io.records import Record

# By module and class: the tag, then each field that is renamed (`old:new`) or dropped (`old:`).
CLASSES = {
    "inference.result.Inference": "inference traits:model",
    "inference.result.Traits": "model_summary",
    "inference.supports.Support": "support",
    "inference.plan.Plan": "plan",
    "inference.plan.Round": "ais_batches route:proposal",
    "inference.measure.Route": "ais_proposal source:initial",
    "inference.bridge.Source": "initial_distribution fitted:reference middles:circle_centres",
    "inference.schedule.Schedule": "annealing_schedule lengths:path_lengths params:move_params",
    "inference.autopilot.AutopilotParams": "adaptive_hmc_params",
    "inference.comparison.Comparison": "comparison",
    "inference.model.Reference": "reference",
    "references.fitted.FittedReference": "fitted_reference",
    "references.coupling.Coupling": "coupling",
    "references.mixture.Mixture": (
        "student_mixture parts:components log_shares:log_weights num_parts:num_components"
    ),
    "references.student.Student": "student degrees:degrees_of_freedom",
    "references.marginals.Marginals": "sinh_marginals",
    "references.marginals.Gaussians": "marginal_gaussians shares:weights",
    "references.pool.Pool": "pool columns:points scores:gradients",
    "core.result.Result": "run_result",
    "core.contract.Adaptor": "adaptor",
    "tempering.state.SamplerState": "sampler_state ledger:bookkeeping",
    "tempering.state.Ledger": "sampler_bookkeeping placement:",
    "tempering.state.Cache": "sampler_cache",
    "tempering.state.SamplerInfo": "sampler_info",
    "tempering.kernel.Sampler": (
        "sampler scheme:resampling threshold:resampling_threshold num_moves:num_mcmc_steps "
        "keep_all:waste_free max_moves:max_mcmc_steps"
    ),
    "tempering.posterior.PosteriorPath": "posterior_path",
    "tempering.paths.GeometricPath": "geometric_path",
    "diffusion.state.DiffusionState": "diffusion_state ledger:bookkeeping",
    "diffusion.state.Ledger": "diffusion_bookkeeping placement:",
    "diffusion.state.DiffusionInfo": "diffusion_info",
    "diffusion.refitting.Fit": "score_fit",
    "diffusion.frame.Frame": "shear_map",
    "diffusion.mixture.Mixture": "gaussian_mixture",
    "diffusion.schedules.VPNoiseSchedule": "vp_schedule",
    "diffusion.schedules.VENoiseSchedule": "ve_schedule",
    "diffusion.schedules.DiscreteNoiseSchedule": "discrete_schedule",
    "diffusion.schedules.Level": "noise_level",
    "diffusion.sampler.DiffusionSampler": (
        "diffusion_sampler scheme:resampling threshold:resampling_threshold"
    ),
    "diffusion.guide.Guide": "guide",
    "diffusion.model_guide.ModelGuide": "diffusion_guide",
    "diffusion.score.ScoreGuide": "score_guide",
    "diffusion.model.DiffusionModel": "diffusion_model",
    "moves.chain.ChainState": "chain_state",
    "moves.chain.Chain": "chain",
    "moves.custom.PositionState": "position_state",
    "moves.custom.CustomChain": "custom_chain",
    "moves.custom.CustomMove": "custom_move",
    "moves.batch.Evaluation": "evaluation",
    "moves.params.MoveParams": "move_params",
    "moves.crank_nicolson.PcnParams": "pcn_params",
    "moves.metropolis.MoveInfo": "move_info",
    "moves.composed.ComposedInfo": "composed_info",
    "moves.composed.PartInfo": "part_info",
    "moves.hamiltonian.Hamiltonian": "hmc",
    "moves.hamiltonian.Langevin": "mala",
    "moves.random_walk.RandomWalk": "random_walk",
    "moves.crank_nicolson.CrankNicolson": "pcn",
    "moves.slice.SliceSampler": "slice_sampler",
    "moves.site_by_site.Gibbs": "discrete_gibbs",
    "moves.site_by_site.SiteMetropolis": "discrete_metropolis",
    "moves.locally_balanced.LocallyBalanced": "locally_balanced",
    "moves.cycle.Cycle": "cycle parts:moves",
    "moves.blocks.Blocks": "blocks parts:moves",
    "population.block.Block": "block",
    "population.resampling.systematic": "systematic",
    "population.resampling.stratified": "stratified",
    "population.resampling.residual": "residual",
    "population.resampling.multinomial": "multinomial",
    "adaptation.metric._fit_population": "particle_adaptor",
    "adaptation.metric._fit_if_population": "default_particle_adaptor",
    "interop.blackjax_move.BlackjaxChain": "blackjax_chain",
    "interop.blackjax_move._Recipe": "blackjax_move module:algorithm others:parameters factory:",
    "annealing.bounds.Bounds": "bounds",
    "annealing.optimize.OptimizedSchedule": "optimized_schedule",
    "annealing.terminal.TerminalEstimate": "terminal_estimate",
    "diagnostics.population.PopulationDiagnostics": "population_diagnostics",
    "diagnostics.replicates.ReplicateSummary": "replicate_summary",
    "diagnostics.tails.TailDiagnostics": "tail_diagnostics",
    "gradients.annealing.Annealing": "annealing",
    "gradients.lower_bound.WeightedDraws": "weighted_draws",
    "gradients.tuning.Tuned": "tuned_annealing",
    "reranking.certificate.Reranking": "reranking",
    "testing.InvarianceReport": "invariance_report",
}


def as_record(address: str, fields: dict[str, Any]) -> Record:
    """Rename an instance of the class at `address`, a key of `CLASSES`."""
    tag, *changes = CLASSES[address].split()
    renamed = {old: new for old, _, new in (change.partition(":") for change in changes)}
    pairs = ((renamed.get(name, name), value) for name, value in fields.items())
    return Record(tag, {name: value for name, value in pairs if name})
