"""Find a model and its drafter, check them against each other, and load them."""
