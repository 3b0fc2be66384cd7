"""Model, Sequential and functional graphs: compile, fit, summaries and saving."""
