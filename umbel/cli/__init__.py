"""The `umbel` command. It imports neither torch nor Flower until a command needs them."""
