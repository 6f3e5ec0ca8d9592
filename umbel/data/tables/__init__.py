"""Users' tables: reading them, their statistics, and the preprocessing that follows from those."""
