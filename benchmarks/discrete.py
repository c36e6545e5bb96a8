"""Discrete models with known answers: an Ising torus, a Boltzmann machine and Latin squares."""

import argparse
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import probjax_ais as pa
from benchmarks.timing import seconds
from probjax_ais.population.particles import draw_many

SIDE, CRITICAL = 32, math.asinh(1) / 2
ORDER, COLDEST, LOG_COUNT = 11, 135.0, 110.271727
PAIRS = np.triu_indices(ORDER, 1)


def flat(x: jax.Array) -> float:
    return 0.0


def repeat(solve: Callable[[jax.Array], Any], num_seeds: int) -> tuple[float, np.ndarray]:
    """Return the mean warm seconds, and the result for each seed."""
    times, results = zip(
        *(seconds(solve, jax.random.key(s)) for s in range(num_seeds)), strict=True
    )
    return np.mean(times[1:]), np.array(results, float)


def kaufman(coupling: np.ndarray, side: int = SIDE) -> np.ndarray:
    """Return the exact log partition function of the torus, up to the critical coupling."""
    k = np.asarray(coupling, float)[..., None]
    gaps = np.arccosh(
        np.maximum(np.cosh(2 * k) / np.tanh(2 * k) - np.cos(np.pi * np.arange(2 * side) / side), 1)
    )
    halves = side * gaps / 2
    with np.errstate(divide="ignore"):
        logs = [
            np.sum(h + np.log1p(sign * np.exp(-2 * h)), axis=-1)
            for h in (halves[..., 1::2], halves[..., ::2])
            for sign in (1, -1)
        ]
    # Above the critical temperature, the first gap counts as negative.
    total = logs[0] + np.log(np.exp(np.stack(logs, -1) - logs[0][..., None]) @ [1, 1, 1, -1])
    return total + side**2 / 2 * np.log(2 * np.sinh(2 * k[..., 0])) - np.log(2)


def ising(num_seeds: int) -> None:
    """One AIS run gives log Z at each of its temperatures, in 1e6 sweeps with its pilots."""
    is_black = (np.arange(SIDE)[:, None] + np.arange(SIDE)) % 2 == 0
    num_runs, num_steps, num_pilot_runs = 110, 8000, 15

    def bonds(spins: jax.Array) -> jax.Array:
        return CRITICAL * jnp.sum(spins * (jnp.roll(spins, 1, 0) + jnp.roll(spins, 1, 1)))

    def heat_bath(key: jax.Array, spins: jax.Array, target: pa.Target) -> jax.Array:
        chances = jax.nn.sigmoid(2 * CRITICAL * target.temperature * jnp.arange(-4, 5, 2))
        uniforms = jax.random.uniform(key, spins.shape)
        least_fields = sum(2 * (uniforms >= chance).astype(jnp.int8) for chance in chances) - 4
        for colour in (is_black, ~is_black):
            field = sum(jnp.roll(spins, shift, axis) for shift in (1, -1) for axis in (0, 1))
            spins = jnp.where(colour, 2 * (field >= least_fields).astype(jnp.int8) - 1, spins)
        return spins

    def draw(key: jax.Array) -> jax.Array:
        return jax.random.rademacher(key, (SIDE, SIDE), jnp.int8)

    kernel = pa.ais(flat, bonds, move=pa.custom_move(heat_bath))

    def solve(key: jax.Array) -> Any:
        pilot_key, draw_key, key = jax.random.split(key, 3)
        schedule = pa.optimize_schedule(
            pilot_key, kernel, draw, None, num_steps, num_particles=num_pilot_runs
        ).temperatures
        state = kernel.init(key, draw_many(draw, draw_key, num_runs))
        result = pa.run(
            key, kernel, state, None, num_steps, args=(schedule,), collect="log_evidence"
        )
        return schedule, result.trace["log_evidence"]

    elapsed, results = repeat(solve, num_seeds)
    errors = results[:, 1] + SIDE**2 * np.log(2) - kaufman(CRITICAL * results[:, 0])
    rmse = np.sqrt(np.mean(errors**2, axis=0))
    print(
        f"Ising, exact {kaufman(CRITICAL):.8f}: error {rmse[-1]:.3f} at the critical point and at "
        f"most {rmse.max():.3f}, in under {(num_runs + num_pilot_runs) * num_steps:,} sweeps and "
        f"{elapsed:.1f} s"
    )


def boltzmann_machine(num_seeds: int) -> None:
    """Anneal the 64 visible units of a random machine, and sum over its 20 hidden ones."""
    rng = np.random.default_rng(0)
    weights, visible, hidden = (rng.normal(0, 0.5, shape) for shape in ((64, 20), 64, 20))
    visible, hidden = visible - weights.sum(1) / 2, hidden - weights.sum(0) / 2
    states = ((np.arange(2**20)[:, None] >> np.arange(20)) & 1).reshape(64, -1, 20)
    exact = special.logsumexp(
        [h @ hidden + np.logaddexp(0, h @ weights.T + visible).sum(1) for h in states]
    )

    def loglikelihood(v: jax.Array) -> jax.Array:
        return v @ visible + jax.nn.softplus(v @ weights + hidden).sum()

    def draw(key: jax.Array) -> jax.Array:
        return jax.random.randint(key, (64,), 0, 2)

    moves = {
        "discrete_gibbs": pa.discrete_gibbs(2),
        "discrete_metropolis": pa.discrete_metropolis(2),
        "locally_balanced, by gradient": pa.locally_balanced(2, use_gradient=True),
    }
    print(f"Boltzmann machine, exact {exact:.3f}, by infer:")
    for name, move in moves.items():

        def solve(key: jax.Array, move: Any = move) -> Any:
            result = pa.infer(key, flat, loglikelihood, draw, move=move)
            return result.log_evidence + 64 * np.log(2) - exact, result.log_evidence_stderr

        elapsed, results = repeat(solve, num_seeds)
        real, reported = np.sqrt(np.mean(results**2, axis=0))
        print(
            f"  {name}: error {real:.3f}, reported {reported:.3f}, in {elapsed:.1f} s", flush=True
        )


def clashes(square: jax.Array) -> jax.Array:
    """Return how often each symbol stands in each column, shape (column, symbol)."""
    return jnp.sum(
        square[:, :, None] == jnp.arange(ORDER, dtype=square.dtype), axis=0, dtype=jnp.int8
    )


def latin_likelihood(square: jax.Array) -> jax.Array:
    return -COLDEST * (jnp.sum(clashes(square).astype(int) ** 2) - ORDER**2)


def draw_square(key: jax.Array) -> jax.Array:
    rows = jnp.tile(jnp.arange(ORDER, dtype=jnp.int8), (ORDER, 1))
    return jax.random.permutation(key, rows, axis=1, independent=True)


def swap(key: jax.Array, square: jax.Array, target: pa.Target, is_informed: bool) -> jax.Array:
    """Swap two entries of a random row: any two, or two chosen by the fall in energy."""
    row_draw, pair_draw, accept_draw = jax.random.uniform(key, (3,))
    index = (ORDER * row_draw).astype(int)
    row = square[index]
    others = clashes(square) - (row[:, None] == jnp.arange(ORDER))

    def gains(row: jax.Array) -> jax.Array:
        costs = others[:, row]  # Of each column, if it held the symbol of each other column.
        rises = costs[PAIRS] + costs.T[PAIRS] - sum(jnp.diag(costs)[side] for side in PAIRS)
        return -2 * COLDEST * target.temperature * rises

    def log_chances(row: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(is_informed * jnp.minimum(gains(row), 0))

    there = log_chances(row)
    pair = jnp.minimum(jnp.sum(jnp.cumsum(jnp.exp(there)) <= pair_draw), len(there) - 1)
    first, second = (jnp.asarray(side)[pair] for side in PAIRS)
    new = row.at[first].set(row[second]).at[second].set(row[first])
    log_ratio = gains(row)[pair] + log_chances(new)[pair] - there[pair]
    return square.at[index].set(jnp.where(jnp.log1p(-accept_draw) <= log_ratio, new, row))


def latin_squares(num_seeds: int) -> None:
    """Count the squares of order 11 by waste-free SMC, with 2e5 moves at each temperature."""
    for is_informed in (False, True):
        move = pa.custom_move(jax.tree_util.Partial(swap, is_informed=is_informed))
        kernel = pa.smc(flat, latin_likelihood, move=move, waste_free=2000, target_ess=0.5)

        def solve(key: jax.Array, kernel: Any = kernel) -> Any:
            draw_key, key = jax.random.split(key)
            state = kernel.init(key, draw_many(draw_square, draw_key, 200_000))
            result = pa.run(key, kernel, state, None, 100, throw=False)
            error = result.state.log_evidence + ORDER * math.lgamma(ORDER + 1) - LOG_COUNT
            return error, result.num_steps_taken, result.status != pa.Status.OK

        elapsed, results = repeat(solve, num_seeds)
        errors, num_steps, is_flagged = results.T
        print(
            f"Latin squares, {'informed' if is_informed else 'uniform'} swaps: error "
            f"{np.sqrt(np.mean(errors**2)):.3f}, bias {errors.mean():+.3f}, in "
            f"{num_steps.mean():.1f} temperatures and {elapsed:.1f} s; "
            f"{is_flagged.sum():.0f} not OK",
            flush=True,
        )


def main() -> None:
    studies = {"ising": ising, "boltzmann": boltzmann_machine, "latin": latin_squares}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="?", choices=studies)
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    for name in [options.study] if options.study else studies:
        studies[name](options.seeds)


if __name__ == "__main__":
    main()
