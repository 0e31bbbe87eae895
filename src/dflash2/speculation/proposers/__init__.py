"""Drafting with a network: a block drafter such as DFlash 2, or a model's MTP head."""
