"""`SGPR`, `FITC` and `SVGP`: the methods with inducing points."""
