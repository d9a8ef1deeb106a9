"""A file holds only the name of code, so code that holds values must be refused."""

import functools

import jax
import pytest

import gpjax_lite as gpl


def trend(x):
    return x[0]


def scaled(scale, function):
    @functools.wraps(function)
    def wrapper(x):
        return scale * function(x)

    return wrapper


@functools.partial(scaled, 3.0)
def tripled(x):
    return x[0]


def with_default(slope):
    def mean(x, slope=slope):
        return slope * x[0]

    return mean


def kernel_class(power):
    class Cauchy(gpl.AbstractStationary):
        def profile(self, r2):
            return (1 + r2) ** -power

    return Cauchy


@pytest.mark.parametrize(
    ("make", "lost"),
    [
        (lambda: scaled(5.0, trend), "scale"),
        (lambda: jax.jit(scaled(5.0, trend)), "scale"),
        (lambda: with_default(5.0), "slope"),
        (lambda: kernel_class(3.0)(), "power"),
    ],
)
def test_hidden_values_are_refused(make, lost, path):
    with pytest.raises(TypeError, match=f"closure over {lost},"):
        gpl.save(path, make())
    assert not path.exists()


def test_values_that_are_part_of_the_code_are_not(path):
    def literal(x, slope=2.0):
        return slope * x[0]

    class Local(gpl.AbstractMean):
        slope: float = 4.0

        def __call__(self, x):
            return self.slope * x[0]

    gpl.save(path, [tripled, literal, Local()])
    means = gpl.load(path, custom=[tripled, literal, Local])
    assert [mean([1.0]) for mean in means] == [3, 2, 4]
