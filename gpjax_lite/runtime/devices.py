"""Split rows over every device of every host, with JAX's own sharding."""

from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_ROWS = PartitionSpec("rows")


def by_rows() -> NamedSharding:
    """The placement that gives each device an equal share of the leading axis."""
    return NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), _ROWS)


def over_devices[S, R, T](function: Callable[[S, R], T], shared: S, rows: R) -> T:
    """Run `function(shared, rows)` with a share of the rows on each device, and join the results.

    The leading axis of `rows` must be a multiple of `jax.device_count()`. Inside another such
    call, which already occupies the devices, the work stays where it is.
    """
    if jax.device_count() == 1 or jax.sharding.get_abstract_mesh().manual_axes:
        return function(shared, rows)
    arrays, rest = eqx.partition(shared, eqx.is_array)
    return jax.shard_map(
        lambda arrays, rows: function(eqx.combine(arrays, rest), rows),
        mesh=by_rows().mesh,
        in_specs=(PartitionSpec(), _ROWS),
        out_specs=_ROWS,
        check_vma=False,
    )(arrays, rows)


def platform() -> str:
    """The kind of the default device, such as "cpu" or "gpu". It follows `jax.default_device`."""
    chosen = jax.config.jax_default_device
    if chosen is None:
        return jax.default_backend()
    return chosen if isinstance(chosen, str) else chosen.platform
