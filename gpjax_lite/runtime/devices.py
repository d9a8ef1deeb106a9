"""Which devices take part in a computation, and how rows are split over them."""

import contextlib
import math
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gpjax_lite.runtime.trees import is_concrete

_ROWS = PartitionSpec("rows")
_CHOSEN = jax.make_user_context()  # JAX traces a function anew for each value.

Devices = tuple[jax.Device, ...]


def devices() -> Devices:
    """Those that share the work: all of every host, unless the data or the caller chose one."""
    if _CHOSEN.value:
        return _CHOSEN.value
    default = jax.config.jax_default_device
    return (default,) if isinstance(default, jax.Device) else tuple(jax.devices(default))


def spans_hosts() -> bool:
    """Whether other processes run the same program, and so must make the same choices."""
    return any(device.process_index != jax.process_index() for device in devices())


def following(*trees: object) -> contextlib.AbstractContextManager[object]:
    """A context in which work stays on the device on which some arrays were placed.

    The largest array stands for the data. If it is traced it hides its device, so rows are then
    split only if some array shows a mesh of them all.
    """
    if _CHOSEN.value or jax.device_count() == 1:
        return contextlib.nullcontext()
    arrays = filter(eqx.is_array, jax.tree.leaves(trees))
    if is_concrete(max(arrays, key=lambda array: array.size, default=None)):
        return _CHOSEN(chosen if (chosen := _placement(trees)) else devices())
    meshes = (jax.typeof(v).sharding.mesh for v in jax.tree.leaves(trees) if not is_concrete(v))
    everywhere = any(math.prod(mesh.axis_sizes) == len(devices()) for mesh in meshes)
    return _CHOSEN(devices()) if everywhere else on_one_device()


def on_one_device() -> contextlib.AbstractContextManager[object]:
    """A context in which no rows are split, so that JAX places the work as it would any other."""
    return _CHOSEN((jax.local_devices(backend=platform())[0],))


def _placement(tree: object) -> Devices:
    """The devices to which the first array that `jax.device_put` placed is committed."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and is_concrete(leaf) and leaf.committed:
            sharding = leaf.sharding
            named = isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)
            return tuple(sharding.mesh.devices.flat if named else sharding.device_set)
    return ()


def placed_device(*trees: object) -> jax.Device | None:
    """The one device on which some arrays were placed, unless JAX would use no other anyway."""
    found = _placement(trees)
    return found[0] if len(found) == 1 and list(found) != jax.devices() else None


def placed_like[T](given: object, tree: T) -> T:
    """`tree`, back on any device on which the `given` arrays were placed."""
    arrays = [v for v in (given if type(given) is tuple else [given]) if isinstance(v, jax.Array)]
    if (device := placed_device(arrays)) is None:
        return tree
    return jax.tree.map(lambda v: jax.device_put(v, device) if eqx.is_array(v) else v, tree)


def in_this_context[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`function`, for another thread: JAX's settings of precision and devices are per thread."""
    x64, default, chosen = jax.config.jax_enable_x64, jax.config.jax_default_device, devices()

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.enable_x64(x64), jax.default_device(default), _CHOSEN(chosen):
            return function(*args, **kwargs)

    return call


def by_rows() -> NamedSharding:
    """The placement that gives each device an equal share of the leading axis."""
    return NamedSharding(Mesh(np.array(devices()), ("rows",)), _ROWS)


def over_devices[S, R, T](function: Callable[[S, R], T], shared: S, rows: R) -> T:
    """Run `function(shared, rows)` with a share of the rows on each device, and join the results.

    The leading axis of `rows` must be a multiple of the number of `devices`. Inside another such
    call, which already occupies them, the work stays where it is.
    """
    if len(devices()) == 1 or jax.sharding.get_abstract_mesh().manual_axes:
        return function(shared, rows)
    arrays, rest = eqx.partition(shared, eqx.is_array)
    # A program cannot hold two meshes, so any on which the user has placed the data is kept.
    seen = (
        jax.typeof(v).sharding.mesh for v in jax.tree.leaves((arrays, rows)) if not is_concrete(v)
    )
    mesh = next(
        (m for m in seen if m.size == len(devices()) and m.are_all_axes_auto), by_rows().mesh
    )
    split = PartitionSpec(mesh.axis_names)
    return jax.shard_map(
        lambda arrays, rows: function(eqx.combine(arrays, rest), rows),
        mesh=mesh,
        in_specs=(PartitionSpec(), split),
        out_specs=split,
        check_vma=False,
    )(arrays, rows)


def platform() -> str:
    """The kind of the default device, such as "cpu" or "gpu". It follows `jax.default_device`."""
    chosen = jax.config.jax_default_device
    if chosen is None:
        return jax.default_backend()
    return chosen if isinstance(chosen, str) else chosen.platform
