"""What each kind of result says when it is shown: one module for each kind."""
