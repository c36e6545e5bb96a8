"""The table of stored names: it fits the classes, covers every result, and is documented."""

import dataclasses
import inspect
import re
import sys
import typing
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import probjax_ais as pa
from probjax_ais import schema
from probjax_ais.core.pacing import Report
from probjax_ais.io import codec, records
from probjax_ais.io.carries import pace_with_checkpoints
from probjax_ais.io.checkpoints import Call, Checkpoints, Probe
from tests.helpers import KEY, assert_identical
from tests.stored import calls

DOCS = Path(__file__).parents[2] / "docs"
# A loaded state is on no mesh.
UNSTORED = {"placement"}


def test_every_line_fits_its_class():
    for entry in records.entries().values():
        kind = entry.resolve()
        assert records.address_of(kind) == entry.address
        fields = set(records.field_names(kind)) if inspect.isclass(kind) else set()
        listed = {path.split(".")[0] for path in entry.attributes.values()}
        assert listed == fields - UNSTORED if entry.is_storable else listed <= fields, entry.tag
    for address, attribute in schema.WRAPPERS.items():
        kind = records.Entry("", address, {}, frozenset(), False).resolve()
        assert attribute in records.field_names(kind)


def classes_in(hint, seen):
    """Add the package's record classes that a value of this type can hold."""
    if inspect.isclass(hint) and records.address_of(hint) and records.field_names(hint):
        if hint not in seen:
            seen.add(hint)
            for name, inner in typing.get_type_hints(hint).items():
                if name not in UNSTORED:
                    classes_in(inner, seen)
    else:
        for inner in typing.get_args(hint):
            classes_in(inner, seen)


def test_every_class_that_a_result_declares_has_a_tag():
    functions = [getattr(pa, name) for name in pa.__all__] + [pa.testing.check_invariance]
    hints = [typing.get_type_hints(fn).get("return") for fn in functions if inspect.isfunction(fn)]
    hints += [getattr(pa, name) for name in pa.__all__]
    holds_code = {records.entries()[tag].resolve() for tag in schema.DESCRIBED} | {
        pa.Prior,
        pa.Target,
    }
    found = set()
    for hint in hints:
        if hint not in holds_code:
            classes_in(hint, found)
    assert {pa.Plan, pa.Reranking, type(pa.support.positive())} <= found
    tagged = {records.entries()[tag].resolve() for tag in schema.TYPES}
    assert found - tagged == set()


def samplers():
    real = [pa.hmc(2), pa.mala(), pa.random_walk(), pa.pcn(), pa.slice_sampler(), calls.WALK]
    discrete = [pa.discrete_gibbs(2), pa.discrete_metropolis(2), pa.locally_balanced(2)]
    for moves, draws in ((real, calls.DRAWS), (discrete, np.int32(calls.DRAWS > 0))):
        move = pa.cycle(*moves)
        yield pa.smc(calls.standard, calls.standard, move=move, target_ess=0.5), draws
        yield move(calls.standard), draws[0]
    noise = pa.VPNoiseSchedule()
    model = pa.neural.DiffusionModel(lambda params, x, t: x, noise, (2,))
    for guide in (
        pa.score_guide(calls.standard, noise, (2,)),
        pa.neural.diffusion_guide(model, calls.standard),
    ):
        yield pa.diffusion_smc(guide, noise.times(2)), 32


def test_every_class_that_a_kernel_returns_has_a_tag():
    """States, params and infos are declared as pytrees, so only tracing shows what they hold."""

    def outputs(kernel, start):
        state = kernel.refresh(kernel.init(KEY, start))
        params = kernel.init_params(state)
        return (
            params,
            kernel.default_adaptation().init(state, params),
            kernel.step(KEY, state, params),
        )

    for kernel, start in samplers():
        shapes = jax.eval_shape(lambda kernel=kernel, start=start: outputs(kernel, start))
        value = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
        assert_identical(codec.decode(*codec.encode(value)), value)


def test_a_class_of_the_packages_without_a_tag_is_refused():
    with pytest.raises(TypeError, match="holds Report"):
        codec.encode(Report(1, 2, {}))


def test_the_docs_show_the_table():
    rows = re.findall(
        r"^\| `(\w+)` \| (.*?) \|",
        (DOCS / "formats.md").read_text("utf-8").split("## Tags")[1],
        re.M,
    )
    shown = {tag: re.findall(r"`(\w+)`", fields) for tag, fields in rows}
    assert shown == {tag: list(entry.attributes) for tag, entry in records.entries().items()}


class Renamed(typing.NamedTuple):
    """What a later release might make of `MoveParams`."""

    scale: jax.Array
    metric: jax.Array
    halves: jax.Array
    added: jax.Array


def test_a_rename_and_a_new_field_change_one_line(tmp_path, monkeypatch, request):
    def resume(carry):
        call = Call(
            "run", "num_steps", 1, lambda _: {"params": jax.tree.map(jnp.zeros_like, carry)}
        )
        stop = lambda job, carry, allowance: (carry, Report(1, False, {}))
        checkpoints = Checkpoints(tmp_path / "checkpoint", 0, call)
        return pace_with_checkpoints(stop, None, carry, None, checkpoints, lambda _: Probe([]))

    old = pa.MoveParams(jnp.array(0.5), jnp.array([2.0]), None)
    pa.save(tmp_path / "result", old)
    resume(old)

    fields = "step_size=scale inverse_mass_matrix=metric half_factors=halves added?"
    monkeypatch.setitem(schema.TYPES, "move_params", ("moved:Renamed", fields))
    monkeypatch.setitem(sys.modules, "probjax_ais.moved", sys.modules[__name__])
    monkeypatch.setattr(Renamed, "__module__", "probjax_ais.moved")
    records.entries.cache_clear()
    request.addfinalizer(records.entries.cache_clear)
    assert_identical(pa.load(tmp_path / "result"), Renamed(*old, None))
    fresh = Renamed(jnp.array(0.0), jnp.zeros(1), None, jnp.zeros(1))
    assert_identical(resume(fresh), Renamed(*old, jnp.array([jnp.nan])))


def test_a_field_of_a_later_release_is_not_dropped():
    tree, arrays = codec.encode(pa.mala())
    tree["fields"]["novelty"] = 1
    with pytest.raises(pa.CheckpointError, match="Upgrade"):
        codec.decode(tree, arrays)


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float


def test_a_users_dataclass_comes_back_as_such():
    assert codec.decode(*codec.encode(Settings(0.5))) == Settings(0.5)
