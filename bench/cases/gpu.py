"""The likelihood gradient and many fits, beside GPyTorch and plain JAX on the same card."""

import numpy as np

from bench.cases import exact, many
from bench.harness import Case, regression


def gradient_jax(n, d, dtype):
    """What one would write by hand: autodiff through a Cholesky factor."""
    import jax
    import jax.numpy as jnp

    def evidence(parameters, x, y):
        x = x / parameters["scale"]
        squares = (x**2).sum(1)
        r2 = squares[:, None] + squares - 2 * jnp.matmul(x, x.T, precision="highest")
        r = jnp.sqrt(5 * jnp.maximum(r2, 1e-12))
        gram = parameters["variance"] * (1 + r + r**2 / 3) * jnp.exp(-r)
        gram += parameters["noise"] * jnp.eye(n, dtype=dtype)
        return jax.scipy.stats.multivariate_normal.logpdf(y, jnp.zeros_like(y), gram)

    arguments = jax.tree.map(
        lambda v: np.asarray(v, dtype), (exact.tiny_parameters(d), *regression(n, d))
    )
    return exact.jitted(jax.value_and_grad(evidence), *arguments, report=exact.evidence)


GRADIENT = exact.libraries("gradient", "gpytorch") | {"jax plain": gradient_jax}


def gradient(name, n, dtype):
    arguments = {"n": n, "d": 8, "dtype": dtype}
    return Case(f"{name} gradient {dtype} n={n}", GRADIENT, arguments, ("evidence",), 1e-3, 2)


def fits(name, count, n):
    arguments = {"generated": (count, n), "judged": max(count // 100, 1)}
    return Case(f"{name} many {count:,} n={n}", many.BATCHED, arguments, required=10)


CASES = [
    gradient("gpu", 2048, "float64"),
    gradient("gpu", 2048, "float32"),
    fits("gpu", 100_000, 32),
    *(gradient("gpu", n, dtype) for n in (8192, 32_768) for dtype in ("float32", "float64")),
    gradient("gpu rehearsal", 64, "float32"),
    fits("gpu rehearsal", 8, 12),
]
