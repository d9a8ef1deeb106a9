"""How the library's entry points cross from Python into compiled code."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from gpjax_lite._typing import AnyArray
from gpjax_lite.runtime.devices import following
from gpjax_lite.runtime.disk_cache import keep_programs_on_disk
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import is_concrete
from gpjax_lite.runtime.workarounds import PROGRAMS

_WORKSPACE = 3  # The arrays on the way to a result take up to about so many times its size.
_FEWER = "Ask for fewer draws, points or rows at a time."


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """What is left of a pytree without its arrays."""

    structure: jax.tree_util.PyTreeDef
    leaves: tuple[object, ...]

    def filled(self, arrays: Sequence[object]) -> PyTree:
        pairs = zip(arrays, self.leaves, strict=True)
        return self.structure.unflatten(leaf if array is None else array for array, leaf in pairs)


def _split(tree: PyTree, floats: bool) -> tuple[list[object], _Static]:
    leaves, structure = jax.tree.flatten(tree)
    leaves = [np.asarray(v) if floats and type(v) is float else v for v in leaves]
    arrays = [v if eqx.is_array(v) or type(v) is jax.ShapeDtypeStruct else None for v in leaves]
    rest = (leaf if array is None else None for array, leaf in zip(arrays, leaves, strict=True))
    return arrays, _Static(structure, tuple(rest))


class compiled[**P, R]:
    """A function jitted over its arrays and floats, with full-precision matrix products.

    Unlike `eqx.filter_jit`, it can be compiled from shapes alone, and it dispatches faster.
    """

    def __init__(self, function: Callable[P, R]):
        call: Callable[..., R] = function

        def flat(arrays: list[object], static: _Static) -> tuple[list[object], _Static]:
            keep_programs_on_disk()
            PROGRAMS.make_room()
            args, kwargs = static.filled(arrays)
            with jax.default_matmul_precision("highest"):
                results, rest = _split(call(*args, **kwargs), floats=False)
            size = sum(v.size * v.dtype.itemsize for v in jax.tree.leaves(results))
            require_memory(_WORKSPACE * size, np.uint8, "This call", _FEWER)
            return results, rest

        flat.__name__ = getattr(function, "__name__", "compiled")
        self._jit = PROGRAMS.add(jax.jit(flat))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        arrays, static = _split((args, kwargs), floats=True)
        with following(arrays):
            arrays, static = self._jit(arrays, static)
        return static.filled(arrays)

    def precompile(self, pool: "Compiler", *args: object) -> R:
        """Start compiling for these arguments or their shapes, and return the result's shapes."""
        flat = _split((args, {}), floats=True)
        with following():
            pool.start(self._jit.lower(*flat))
            shapes, static = self._jit.eval_shape(*flat)
        return static.filled(shapes)


def is_tracing() -> bool:
    """Whether this is inside a `jit`, where even a function of concrete arrays gives a tracer."""
    return not is_concrete(_identity(np.zeros(())))


_identity = jax.jit(lambda value: value)


class Compiler(NamedTuple):
    """Compiles programs in other threads."""

    threads: Executor
    programs: list[Future[jax.stages.Compiled]]

    def start(self, program: jax.stages.Lowered) -> None:
        self.programs.append(self.threads.submit(program.compile))

    def peak_bytes(self) -> int:
        """The most that any of them needs on a device, as XLA has planned it."""
        plans = (program.result().memory_analysis() for program in self.programs)
        sizes = (
            plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes
            for plan in plans
            if plan is not None
        )
        return max(sizes, default=0)


def compile_together(precompile: Callable[..., object], *args: object) -> None:
    """On first seeing these shapes, compile side by side all that `precompile(pool, *args)` starts.

    XLA compiles one program mostly on one core, and Python can trace the next meanwhile. If any of
    them cannot fit in memory, this raises before the first has run.
    """
    arrays, static = _split(args, floats=True)
    shapes = jax.tree.map(_shape, arrays)
    _compile_once(precompile, tuple(shapes), static)


@functools.lru_cache(maxsize=1024)
def _compile_once(
    precompile: Callable[..., object], shapes: tuple[object, ...], static: _Static
) -> None:
    with _without_garbage_collection(), ThreadPoolExecutor() as threads:
        precompile(pool := Compiler(threads, []), *static.filled(shapes))
    advice = "Use fewer rows, or an inference method for large data, such as SGPR or SVGP."
    require_memory(pool.peak_bytes(), np.uint8, "This fit", advice)


@contextlib.contextmanager
def _without_garbage_collection() -> Generator[None]:
    """Tracing makes many objects and frees few, so searching them costs a seventh of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _shape(array: AnyArray) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(array)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)
