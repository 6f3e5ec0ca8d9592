"""Which examples go where: to which simulated site, and into training, validation or testing."""
