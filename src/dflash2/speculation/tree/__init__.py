"""Draft trees, built from a drafter's candidates and from n-gram lookup."""
