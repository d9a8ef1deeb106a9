"""Helpers for pytrees whose leaves need not all be arrays."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.core
import jax.custom_batching
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PyTree

from gpjax_lite._typing import Trees


def is_concrete(*trees: object) -> bool:
    """Whether the values can be read now, rather than being traced by a JAX transform."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def cast[T](tree: T, dtype: DTypeLike) -> T:
    """Convert every floating leaf to the working precision."""

    def convert(leaf: PyTree) -> PyTree:
        floating = isinstance(leaf, float) or (
            eqx.is_inexact_array(leaf) and leaf.dtype.kind != "c"
        )
        return jnp.asarray(leaf, dtype) if floating else leaf

    return jax.tree.map(convert, tree)


def stop_gradient[T](tree: T) -> T:
    """`stop_gradient` for a pytree that may have leaves other than arrays."""
    return jax.tree.map(lambda v: jax.lax.stop_gradient(v) if eqx.is_array(v) else v, tree)


def jvp_with_zeros[T](function: Callable[..., T], primals: Trees, tangents: Trees) -> tuple[T, T]:
    """`eqx.filter_jvp`, with zeros in place of None for the results that do not change."""
    values, changes = eqx.filter_jvp(function, primals, tangents)
    return values, jax.tree.map(lambda v, c: jnp.zeros_like(v) if c is None else c, values, changes)


def are_mapped(tree: PyTree) -> PyTree:
    """For each leaf, whether the innermost `vmap` gives it an axis. Some leaf must have one."""
    leaves, structure = jax.tree.flatten(tree)
    arrays, found = [jax.lax.stop_gradient(v) for v in leaves if eqx.is_array(v)], []
    probe = jax.custom_batching.custom_vmap(lambda _: jnp.zeros(()))
    probe.def_vmap(lambda _, mapped, __: (found.extend(mapped[0]) or jnp.zeros(()), False))
    probe(arrays)
    flags = iter(found)
    return structure.unflatten(eqx.is_array(v) and bool(next(flags)) for v in leaves)


def select[T](condition: ArrayLike, on_true: T, on_false: T) -> T:
    """`jnp.where` over two pytrees of the same structure."""
    # Otherwise XLA would compile all that leads to the condition once for each leaf.
    condition = jax.lax.optimization_barrier(condition)
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), on_true, on_false)


def assemble[T](kind: type[T], /, **fields: object) -> T:
    """A module with these fields, made as unflattening would: no converter or check runs."""
    module = object.__new__(kind)
    vars(module).update(fields)
    return module


def with_fields[T](module: T, /, **fields: object) -> T:
    """A copy of a module with some fields replaced, static ones too, and no check run."""
    return assemble(type(module), **vars(module) | fields)
