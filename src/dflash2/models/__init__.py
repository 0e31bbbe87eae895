"""The networks. Attribute names follow the checkpoints, and all arithmetic goes through `Ops`."""
