"""The ways to describe work. Each turns its files into the model."""
