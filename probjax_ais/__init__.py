"""Annealed importance sampling and sequential Monte Carlo on JAX."""

from probjax_ais import resampling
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
from probjax_ais.moves.custom import custom_move
from probjax_ais.moves.hamiltonian import hmc, mala
from probjax_ais.moves.params import MoveParams
from probjax_ais.moves.random_walk import random_walk
from probjax_ais.tempering.paths import Target, geometric_path
from probjax_ais.tempering.samplers import ais, smc
from probjax_ais.tempering.state import SamplerInfo, SamplerState

__all__ = [
    "Adaptor",
    "InferenceError",
    "Kernel",
    "MoveParams",
    "Result",
    "SamplerInfo",
    "SamplerState",
    "Status",
    "Target",
    "acceptance_rate_adaptor",
    "ais",
    "compose_adaptors",
    "custom_move",
    "expectation",
    "geometric_path",
    "hmc",
    "mala",
    "particle_adaptor",
    "population_diagnostics",
    "random_walk",
    "resampling",
    "run",
    "smc",
    "summarize_replicates",
]
