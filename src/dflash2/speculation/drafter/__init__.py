"""The DFlash drafter's config and network, which training and decoding share."""
