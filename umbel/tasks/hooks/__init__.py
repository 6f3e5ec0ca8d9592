"""The optional hooks of `Task`, grouped by subject. `Task` inherits every group, and every hook has a default."""
