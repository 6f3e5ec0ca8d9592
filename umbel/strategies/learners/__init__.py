"""What the server asks in a round and makes of the answers: training, in the clear or masked, or a user's query."""
