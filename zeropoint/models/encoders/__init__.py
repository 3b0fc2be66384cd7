"""The networks of encoders: a file for each family, and what they share."""
