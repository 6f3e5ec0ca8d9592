"""What a coordinator writes to its audit trail, beyond the lines that each command writes itself."""
