"""How the library's entry points cross from Python into compiled code."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, get_opaque_trace_state
from jax.typing import DTypeLike

from gpjax_lite import hazards

# On arrays this small, compiling a program takes far longer than running it.
_FEW_ROWS, _FEW_ENTRIES = 512, 2**15
with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Rest:
    """What is left of a pytree without its arrays."""

    structure: Any
    leaves: tuple[Any, ...]

    def filled(self, arrays: Sequence[Any]) -> Any:
        pairs = zip(arrays, self.leaves, strict=True)
        return self.structure.unflatten(leaf if array is None else array for array, leaf in pairs)


def _split(tree: Any, floats: bool) -> tuple[list[Any], _Rest]:
    leaves, structure = jax.tree.flatten(tree)
    leaves = [np.asarray(v) if floats and type(v) is float else v for v in leaves]
    arrays = [v if eqx.is_array(v) or type(v) is jax.ShapeDtypeStruct else None for v in leaves]
    rest = tuple(
        leaf if array is None else None for array, leaf in zip(arrays, leaves, strict=True)
    )
    return arrays, _Rest(structure, rest)


class compiled:
    """A function jitted over its arrays and floats, with full-precision matrix products.

    Unlike `eqx.filter_jit`, it can be compiled from shapes alone, and it dispatches faster.
    """

    def __init__(self, function: Callable[..., Any]):
        def flat(arrays: list[Any], rest: _Rest) -> tuple[list[Any], _Rest]:
            with jax.default_matmul_precision("highest"):
                return _split(function(*rest.filled(arrays)), floats=False)

        flat.__name__ = getattr(function, "__name__", "compiled")
        self._jit = functools.cache(lambda **options: jax.jit(flat, compiler_options=options))

    def __call__(self, *args: Any) -> Any:
        arrays, rest = _split(args, floats=True)
        if get_opaque_trace_state() != _UNTRACED:  # A nested jit may have no compiler options.
            arrays, rest = self._jit()(arrays, rest)
            return rest.filled(arrays)
        if not (known := _known(self, arrays, rest)):
            known |= self._compile(arrays, rest)
        if known["waits"]:
            with hazards.batch_turn:
                arrays, rest = jax.block_until_ready(known["program"](arrays, rest))
        else:
            arrays, rest = known["program"](arrays, rest)
        return rest.filled(arrays)

    def _compile(self, arrays: list[Any], rest: _Rest) -> dict[str, Any]:
        """The compiled program, and whether it has to wait its turn to run."""
        with hazards.compile_turn:
            program, traced = self._trace(arrays, rest)
            traced.lower().compile()
            if hazards.is_short_of_maps():
                _notes.cache_clear()
                jax.clear_caches()
        waits = jax.default_backend() == "cpu" and hazards.batches_lapack(traced.jaxpr.jaxpr)
        return {"program": program, "waits": waits}

    def _trace(self, arrays: list[Any], rest: _Rest) -> tuple[Any, jax.stages.Traced]:
        program = self._jit(**_options(self._jit().trace(arrays, rest).jaxpr))
        return program, program.trace(arrays, rest)

    def prepare(self, pool: Executor, *args: Any) -> Any:
        """Start compiling for these arguments or their shapes, and return the result's shapes."""
        flat = _split(args, floats=True)
        program, traced = self._trace(*flat)
        pool.submit(traced.lower().compile)
        shapes, rest = program.eval_shape(*flat)
        return rest.filled(shapes)


def _options(program: ClosedJaxpr) -> dict[str, Any]:
    """JAX 0.10 still has XLA's earlier code generator for CPUs, which takes half the time."""
    available = jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu"
    if not available or hazards.scatters_much(program.jaxpr):
        return {}
    options: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}
    arrays = *program.in_avals, *program.out_avals
    shapes = [shape for array in arrays if (shape := getattr(array, "shape", ()))]
    if all(shape[0] <= _FEW_ROWS and math.prod(shape) <= _FEW_ENTRIES for shape in shapes):
        options["xla_backend_optimization_level"] = 1
        options["xla_cpu_parallel_codegen_split_count"] = os.cpu_count() or 1
    return options


def compile_together(rehearse: Callable[..., Any], *args: Any) -> None:
    """On first seeing these shapes, compile side by side all that `rehearse(pool, *args)` prepares.

    XLA compiles one program mostly on one core, and Python can trace the next meanwhile.
    """
    known = _known(rehearse, *_split(args, floats=True))
    if not known and get_opaque_trace_state() == _UNTRACED:
        # This only saves time. An error that is not due to the overlap comes again in the call.
        with hazards.compile_turn, contextlib.suppress(Exception), ThreadPoolExecutor() as pool:
            rehearse(pool, *args)
        known["rehearsed"] = True


def _known(function: Any, arrays: list[Any], rest: _Rest) -> dict[str, Any]:
    """What has been noted of a function, for arguments like these."""
    return _notes(function, rest, *((v.shape, v.dtype) for v in arrays if v is not None))


@functools.lru_cache(maxsize=4096)
def _notes(*signature: Any) -> dict[str, Any]:
    return {}


def is_concrete(*trees: Any) -> bool:
    """Whether the values can be read now, rather than being traced by a JAX transform."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def cast(tree: Any, dtype: DTypeLike) -> Any:
    """Convert every floating leaf to the working precision."""

    def convert(leaf: Any) -> Any:
        floating = isinstance(leaf, float) or (
            eqx.is_inexact_array(leaf) and leaf.dtype.kind != "c"
        )
        return jnp.asarray(leaf, dtype) if floating else leaf

    return jax.tree.map(convert, tree)


def frozen(tree: Any) -> Any:
    """`stop_gradient` for a pytree that may have leaves other than arrays."""
    return jax.tree.map(lambda v: jax.lax.stop_gradient(v) if eqx.is_array(v) else v, tree)


def dense_jvp(function: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    """`eqx.filter_jvp`, with zeros in place of None for the results that do not change."""
    values, changes = eqx.filter_jvp(function, primals, tangents)
    return values, jax.tree.map(lambda v, c: jnp.zeros_like(v) if c is None else c, values, changes)


def select(condition: Any, on_true: Any, on_false: Any) -> Any:
    """`jnp.where` over two pytrees of the same structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), on_true, on_false)
