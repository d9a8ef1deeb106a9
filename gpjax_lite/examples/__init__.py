"""Data for the demo and the notebooks."""

from importlib import resources

import numpy as np
from jaxtyping import Float


def mauna_loa() -> tuple[Float[np.ndarray, " 521"], Float[np.ndarray, " 521"]]:
    """Atmospheric CO₂ at Mauna Loa from 1958 to 2001, as (decimal year, ppm).

    Measured by C. D. Keeling and T. P. Whorf (Scripps Institution of Oceanography, 2004). These
    are monthly means of the weekly public-domain copy in `statsmodels.datasets.co2`, placed at
    the middle of each month. Months without a measurement are left out.
    """
    with resources.files(__name__).joinpath("mauna_loa.csv").open() as file:
        year, month, ppm = np.loadtxt(file, delimiter=",", skiprows=1, unpack=True)
    return year + (month - 0.5) / 12, ppm
