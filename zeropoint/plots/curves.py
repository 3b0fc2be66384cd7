from zeropoint.plots import plot_curves  # noqa: F401
