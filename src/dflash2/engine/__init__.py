"""The decode loop. It knows token ids only."""
