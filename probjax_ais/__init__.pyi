from . import interop, neural, plot, resampling, ssm, support, testing
from .adaptation.acceptance import acceptance_rate_adaptor
from .adaptation.compose import compose_adaptors
from .adaptation.metric import particle_adaptor
from .annealing.bounds import Bounds, bidirectional_bounds
from .annealing.optimize import OptimizedSchedule, optimize_schedule
from .annealing.terminal import TerminalEstimate, terminal_chains
from .core.contract import Adaptor, Kernel
from .core.result import Result
from .core.run import run
from .core.status import InferenceError, Status
from .densities.noisy import noisy
from .densities.paths import Target, geometric_path
from .densities.unconstrained import Reference
from .diagnostics.expectation import expectation
from .diagnostics.population import PopulationDiagnostics, population_diagnostics
from .diagnostics.replicates import ReplicateSummary, summarize_replicates
from .diagnostics.tails import TailDiagnostics, tail_diagnostics
from .diffusion.guide import Guide
from .diffusion.sampler import diffusion_smc
from .diffusion.schedules import (
    DiscreteNoiseSchedule,
    NoiseSchedule,
    VENoiseSchedule,
    VPNoiseSchedule,
)
from .diffusion.score import score_guide
from .diffusion.state import DiffusionInfo, DiffusionState
from .gradients.annealing import Annealing
from .gradients.evidence import evidence_gradient
from .gradients.lower_bound import WeightedDraws, annealed_draws, evidence_lower_bound
from .gradients.tuning import Tuned, tune_annealing
from .inference.api import infer
from .inference.comparison import Comparison, compare
from .inference.errors import LikelihoodError
from .inference.importance.plan import ImportancePlan
from .inference.many import map_problems
from .inference.paths import Origin
from .inference.plan import Plan
from .inference.priors import Prior, prior
from .inference.result import Inference
from .inference.updating.api import update
from .io.errors import CheckpointError
from .moves.blocks import blocks
from .moves.crank_nicolson import PcnParams, pcn
from .moves.custom import custom_move
from .moves.cycle import cycle
from .moves.hamiltonian import hmc, mala
from .moves.locally_balanced import locally_balanced
from .moves.params import MoveParams
from .moves.random_walk import random_walk
from .moves.site_by_site import discrete_gibbs, discrete_metropolis
from .moves.slice import slice_sampler
from .reranking.api import certified_rerank
from .reranking.certificate import Reranking
from .storage import load, save
from .tempering.samplers import ais, smc
from .tempering.state import SamplerInfo, SamplerState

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
    "ImportancePlan",
    "Inference",
    "InferenceError",
    "Kernel",
    "LikelihoodError",
    "MoveParams",
    "NoiseSchedule",
    "OptimizedSchedule",
    "Origin",
    "PcnParams",
    "Plan",
    "PopulationDiagnostics",
    "Prior",
    "Reference",
    "ReplicateSummary",
    "Reranking",
    "Result",
    "SamplerInfo",
    "SamplerState",
    "Status",
    "TailDiagnostics",
    "Target",
    "TerminalEstimate",
    "Tuned",
    "VENoiseSchedule",
    "VPNoiseSchedule",
    "WeightedDraws",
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
    "interop",
    "load",
    "locally_balanced",
    "mala",
    "map_problems",
    "neural",
    "noisy",
    "optimize_schedule",
    "particle_adaptor",
    "pcn",
    "plot",
    "population_diagnostics",
    "prior",
    "random_walk",
    "resampling",
    "run",
    "save",
    "score_guide",
    "slice_sampler",
    "smc",
    "ssm",
    "summarize_replicates",
    "support",
    "tail_diagnostics",
    "terminal_chains",
    "testing",
    "tune_annealing",
    "update",
]
