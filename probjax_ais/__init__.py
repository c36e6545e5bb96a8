"""Annealed importance sampling and sequential Monte Carlo on JAX."""

from probjax_ais import resampling, support
from probjax_ais.adaptation.acceptance import acceptance_rate_adaptor
from probjax_ais.adaptation.compose import compose_adaptors
from probjax_ais.adaptation.metric import particle_adaptor
from probjax_ais.core.contract import Adaptor, Kernel
from probjax_ais.core.result import Result
from probjax_ais.core.run import run
from probjax_ais.core.status import InferenceError, Status
from probjax_ais.diagnostics.expectation import expectation
from probjax_ais.diagnostics.population import population_diagnostics
from probjax_ais.diagnostics.replicates import summarize_replicates
from probjax_ais.inference.api import infer
from probjax_ais.inference.bridge import Origin
from probjax_ais.inference.comparison import Comparison, compare
from probjax_ais.inference.model import Reference
from probjax_ais.inference.plan import Plan
from probjax_ais.inference.result import Inference
from probjax_ais.moves.crank_nicolson import PcnParams, pcn
from probjax_ais.moves.custom import custom_move
from probjax_ais.moves.hamiltonian import hmc, mala
from probjax_ais.moves.params import MoveParams
from probjax_ais.moves.random_walk import random_walk
from probjax_ais.tempering.paths import Target, geometric_path
from probjax_ais.tempering.samplers import ais, smc
from probjax_ais.tempering.state import SamplerInfo, SamplerState

__all__ = [
    "Adaptor",
    "Comparison",
    "Inference",
    "InferenceError",
    "Kernel",
    "MoveParams",
    "Origin",
    "PcnParams",
    "Plan",
    "Reference",
    "Result",
    "SamplerInfo",
    "SamplerState",
    "Status",
    "Target",
    "acceptance_rate_adaptor",
    "ais",
    "compare",
    "compose_adaptors",
    "custom_move",
    "expectation",
    "geometric_path",
    "hmc",
    "infer",
    "mala",
    "particle_adaptor",
    "pcn",
    "population_diagnostics",
    "random_walk",
    "resampling",
    "run",
    "smc",
    "summarize_replicates",
    "support",
]
