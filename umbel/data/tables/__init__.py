"""Reading users' tables, summarising their columns, and turning the columns into a model's inputs."""
