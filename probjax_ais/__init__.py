"""Annealed importance sampling and sequential Monte Carlo on JAX."""

from probjax_ais import neural, resampling, support, testing
from probjax_ais.adaptation.acceptance import acceptance_rate_adaptor
from probjax_ais.adaptation.compose import compose_adaptors
from probjax_ais.adaptation.metric import particle_adaptor
from probjax_ais.annealing.bounds import Bounds, bidirectional_bounds
from probjax_ais.annealing.optimize import OptimizedSchedule, optimize_schedule
from probjax_ais.annealing.terminal import TerminalEstimate, terminal_chains
from probjax_ais.core.contract import Adaptor, Kernel
from probjax_ais.core.result import Result
from probjax_ais.core.run import run
from probjax_ais.core.status import InferenceError, Status
from probjax_ais.core.store import CheckpointError
from probjax_ais.diagnostics.expectation import expectation
from probjax_ais.diagnostics.population import population_diagnostics
from probjax_ais.diagnostics.replicates import summarize_replicates
from probjax_ais.diagnostics.tails import tail_diagnostics
from probjax_ais.diffusion.guide import Guide
from probjax_ais.diffusion.sampler import diffusion_smc
from probjax_ais.diffusion.schedules import (
    DiscreteNoiseSchedule,
    NoiseSchedule,
    VENoiseSchedule,
    VPNoiseSchedule,
)
from probjax_ais.diffusion.score import score_guide
from probjax_ais.diffusion.state import DiffusionInfo, DiffusionState
from probjax_ais.gradients.annealing import Annealing
from probjax_ais.gradients.evidence import evidence_gradient
from probjax_ais.gradients.lower_bound import annealed_draws, evidence_lower_bound
from probjax_ais.gradients.tuning import tune_annealing
from probjax_ais.inference.api import infer
from probjax_ais.inference.bridge import Origin
from probjax_ais.inference.comparison import Comparison, compare
from probjax_ais.inference.many import map_problems
from probjax_ais.inference.model import Reference
from probjax_ais.inference.plan import Plan
from probjax_ais.inference.result import Inference
from probjax_ais.inference.updating import update
from probjax_ais.moves.blocks import blocks
from probjax_ais.moves.crank_nicolson import PcnParams, pcn
from probjax_ais.moves.custom import custom_move
from probjax_ais.moves.cycle import cycle
from probjax_ais.moves.hamiltonian import hmc, mala
from probjax_ais.moves.locally_balanced import locally_balanced
from probjax_ais.moves.params import MoveParams
from probjax_ais.moves.random_walk import random_walk
from probjax_ais.moves.site_by_site import discrete_gibbs, discrete_metropolis
from probjax_ais.moves.slice import slice_sampler
from probjax_ais.reranking.api import certified_rerank
from probjax_ais.reranking.certificate import Reranking
from probjax_ais.storage import load, save
from probjax_ais.tempering.paths import Target, geometric_path
from probjax_ais.tempering.samplers import ais, smc
from probjax_ais.tempering.state import SamplerInfo, SamplerState

__all__ = [
    "Adaptor",
    "Annealing",
    "Bounds",
    "CheckpointError",
    "Comparison",
    "DiffusionInfo",
    "DiffusionState",
    "DiscreteNoiseSchedule",
    "Guide",
    "Inference",
    "InferenceError",
    "Kernel",
    "MoveParams",
    "NoiseSchedule",
    "OptimizedSchedule",
    "Origin",
    "PcnParams",
    "Plan",
    "Reference",
    "Reranking",
    "Result",
    "SamplerInfo",
    "SamplerState",
    "Status",
    "Target",
    "TerminalEstimate",
    "VENoiseSchedule",
    "VPNoiseSchedule",
    "acceptance_rate_adaptor",
    "ais",
    "annealed_draws",
    "bidirectional_bounds",
    "blocks",
    "certified_rerank",
    "compare",
    "compose_adaptors",
    "custom_move",
    "cycle",
    "diffusion_smc",
    "discrete_gibbs",
    "discrete_metropolis",
    "evidence_gradient",
    "evidence_lower_bound",
    "expectation",
    "geometric_path",
    "hmc",
    "infer",
    "load",
    "locally_balanced",
    "mala",
    "map_problems",
    "neural",
    "optimize_schedule",
    "particle_adaptor",
    "pcn",
    "population_diagnostics",
    "random_walk",
    "resampling",
    "run",
    "save",
    "score_guide",
    "slice_sampler",
    "smc",
    "summarize_replicates",
    "support",
    "tail_diagnostics",
    "terminal_chains",
    "testing",
    "tune_annealing",
    "update",
]
