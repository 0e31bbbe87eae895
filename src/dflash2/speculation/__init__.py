"""The proposers, which draft the tokens that the target verifies."""
