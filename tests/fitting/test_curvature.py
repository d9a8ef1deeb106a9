"""The compact form of L-BFGS, against optax's two-loop recursion and the dense BFGS update."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from gpjax_lite.fitting.curvature import InverseHessian


def iterates(rng, size, count):
    """Points, and the gradients there of a convex function that is not quadratic."""
    root, points = rng.normal(size=(size, size)), rng.normal(size=(count, size))
    return points, points @ (root @ root.T + np.eye(size)) + np.sinh(points)


@jax.jit
def learn(curvature, step, change, gradient):
    curvature = curvature.updated(step, change)
    return curvature, curvature.times(gradient)


@pytest.mark.parametrize("size", [1, 3, 7, 40])
def test_directions_equal_those_of_optax_as_the_memory_wraps(size, rng):
    points, gradients = iterates(rng, size, 60)
    curvature = InverseHessian.empty(points[0])
    reference = optax.scale_by_lbfgs(memory_size=len(curvature.steps))
    update = jax.jit(reference.update)
    expected, state = update(gradients[0], reference.init(points[0]), points[0])
    assert_allclose(curvature.times(gradients[0]), expected)
    for i in range(1, 60):
        pair = points[i] - points[i - 1], gradients[i] - gradients[i - 1]
        curvature, found = learn(curvature, *pair, gradients[i])
        expected, state = update(gradients[i], state, points[i])
        assert_allclose(found, expected, rtol=1e-8, atol=1e-10)


def test_it_is_the_bfgs_update_of_a_scaled_identity(rng):
    steps, changes = (np.diff(values, axis=0) for values in iterates(rng, 5, 7))
    curvature = InverseHessian.empty(steps[0])
    dense = np.eye(5) * (steps[-1] @ changes[-1]) / (changes[-1] @ changes[-1])
    for step, change in zip(steps, changes, strict=True):
        curvature = curvature.updated(step, change)
        projection = np.eye(5) - np.outer(step, change) / (step @ change)
        dense = projection @ dense @ projection.T + np.outer(step, step) / (step @ change)
    assert_allclose(jax.vmap(curvature.times)(np.eye(5)), dense, atol=1e-12)


def test_a_step_of_zero_leaves_a_direction_of_descent(rng):
    points, gradients = iterates(rng, 3, 2)
    curvature = InverseHessian.empty(points[0]).updated(*np.diff([points, gradients], axis=1)[:, 0])
    direction = learn(curvature, np.zeros(3), np.zeros(3), gradients[1])[1]
    assert 0 < direction @ gradients[1] < np.inf
