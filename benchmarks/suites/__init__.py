"""Each benchmark is a function from a `Run` to the rows of its table."""
