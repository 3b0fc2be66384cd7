from zeropoint.plots import Box, plot_graph  # noqa: F401
