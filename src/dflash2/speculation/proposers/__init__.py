"""Drafting with a network: DFlash, DFlash 2, DSpark, or a model's MTP head."""
