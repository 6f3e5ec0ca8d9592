"""A model's scores in a report: pooled, by site, by held-out user, by fold and against baselines."""
