"""Training a drafter on replies that the target writes as it goes."""
