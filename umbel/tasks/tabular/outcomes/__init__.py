"""What a table's model predicts: a class, a number, a count, or a risk of an event."""
