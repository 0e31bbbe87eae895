"""The ops that models compute with: `base` is the interface, and each folder implements it."""
