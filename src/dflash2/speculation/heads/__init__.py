"""A drafter's heads, which turn its hidden states into candidate tokens."""
