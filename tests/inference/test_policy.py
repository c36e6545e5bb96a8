"""The decisions of `infer`, from a few numbers each."""

import numpy as np
import pytest

from probjax_ais import Origin, Status
from probjax_ais._jax.arrays import on_host
from probjax_ais.inference.policy import Goal, History, Order, Outcome, Stage, decide
from probjax_ais.population.weight_moments import WeightMoments

SIZE = 512


@pytest.fixture(autouse=True)
def host():
    with on_host():
        yield


def weights(spread, num_batches=2):
    """Lognormal weights, whose relative variance is exp(spread**2) - 1."""
    moments, rng = WeightMoments.empty(), np.random.default_rng(0)
    for _ in range(num_batches):
        moments, _ = moments.add(rng.normal(0, spread, SIZE).astype("f4"))
    return moments


def next_round(stage, origin, spread, num_steps=0, tolerance=0.05, budget=1e8, past=(), **facts):
    order = Order(*np.int32([stage, origin, num_steps, 2]))
    numbers = {"num_live": np.float32(2 * SIZE), "spent": np.float32(2 * SIZE)}
    flags = dict.fromkeys(
        ["has_failed", "is_doubted", "may_repair", "has_uncovered", "lacks_modes"], np.False_
    )
    known = numbers | flags | {"verdict": np.int32(Status.OK), "lacks_pilot": False} | facts
    last = Outcome(
        order,
        weights(spread),
        has_nan=False,
        has_likelihood=True,
        num_coordinates=2,
        has_own_reference=False,
        num_particles=SIZE,
        **known,
    )
    goal = Goal(*np.float32([tolerance, 1000, budget]), np.zeros(3, "f4"), np.True_)
    history = History.first()._replace(**dict(past))
    return decide(last, history, goal, lambda steps: np.float32(SIZE * (1 + steps)))[0]


def test_even_weights_go_straight_to_a_final_round_that_meets_the_tolerance():
    order = next_round(Stage.PROBE, Origin.PRIOR, 0.5, tolerance=0.005)
    needed = np.expm1(0.25) / 0.005**2
    assert order[:3] == (Stage.FINAL, Origin.PRIOR, 0)
    assert needed < order.num_batches * SIZE < 1.6 * needed


def test_uneven_weights_call_for_a_pilot_from_their_source():
    assert next_round(Stage.PROBE, Origin.PRIOR, 8.0).stage == Stage.EXPLORE
    assert next_round(Stage.TRIAL, Origin.FITTED, 8.0).stage == Stage.REFINE


def test_too_few_live_draws_call_for_more():
    order = next_round(Stage.PROBE, Origin.PRIOR, 8.0, num_live=np.float32(5))
    assert (order.stage, order.num_batches) == (Stage.PROBE, 8)


def test_an_exploration_is_followed_by_a_fit_unless_the_prior_has_won():
    assert next_round(Stage.EXPLORE, Origin.PRIOR, 0.5, 20).stage == Stage.FIT
    past = {"prefers_prior": np.True_}
    assert next_round(Stage.EXPLORE, Origin.PRIOR, 0.5, 20, past=past)[:3] == (Stage.FINAL, 0, 20)


def test_annealed_weights_that_vary_much_get_more_steps():
    order = next_round(Stage.TRIAL, Origin.PRIOR, 3.0, 20)
    assert order.stage == Stage.TRIAL and 30 <= order.num_steps <= 80


def test_an_uncovered_point_is_repaired_while_repairs_are_left():
    facts = {"may_repair": np.True_, "has_uncovered": np.True_, "is_doubted": np.True_}
    assert next_round(Stage.TRIAL, Origin.FITTED, 0.3, **facts).stage == Stage.REPAIR
    spent = next_round(Stage.TRIAL, Origin.FITTED, 0.3, past={"repairs_left": np.int32(0)}, **facts)
    assert spent[:2] == (Stage.PROBE, Origin.PRIOR)


def test_only_a_final_round_that_passes_or_a_failure_ends_the_rounds():
    assert next_round(Stage.FINAL, Origin.FITTED, 0.3).stage == Stage.DONE
    assert next_round(Stage.TRIAL, Origin.FITTED, 0.3).stage == Stage.FINAL
    assert next_round(Stage.FINAL, Origin.FITTED, 0.3, tolerance=0.005).stage == Stage.FINAL
    assert next_round(Stage.PROBE, Origin.PRIOR, 0.3, has_failed=np.True_).stage == Stage.DONE


def test_no_sized_round_exceeds_the_budget():
    rng = np.random.default_rng(0)
    for _ in range(200):
        budget, steps = 2 * SIZE + 10 ** rng.uniform(1, 6), rng.choice([0, 5, 50])
        stage, origin = rng.choice([Stage.TRIAL, Stage.FINAL]), rng.integers(2)
        order = next_round(stage, origin, rng.uniform(0.1, 4), steps, 1e-3, budget)
        if order.stage in (Stage.TRIAL, Stage.FINAL):
            assert 0 < int(order.num_batches) * SIZE * (1 + order.num_steps) <= budget - 2 * SIZE


def test_a_mode_that_the_search_has_found_leads_to_a_reference():
    news = {"lacks_modes": np.True_, "verdict": np.int32(Status.UNEXPLORED)}
    assert next_round(Stage.FINAL, Origin.PRIOR, 0.1, **news).stage == Stage.EXPLORE
    assert next_round(Stage.FINAL, Origin.FITTED, 0.1, **news).stage == Stage.TRIAL


def test_outliers_in_the_final_annealing_from_an_ascent_send_it_back_to_the_prior():
    arguments, verdict = (Stage.FINAL, Origin.FITTED, 8.0, 400), np.int32(Status.HEAVY_TAILS)
    order = next_round(*arguments, verdict=verdict, lacks_pilot=True)
    assert order[:2] == (Stage.PROBE, Origin.PRIOR)
    assert next_round(*arguments, verdict=verdict).origin == Origin.FITTED
