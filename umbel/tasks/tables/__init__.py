"""What every task on a table shares: its base class, its checks and its columns' statistics."""
