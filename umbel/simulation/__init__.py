"""What only simulations need: the choice of engine, the virtual clock, observers and a trial of the user's model."""
