"""Every op in plain torch, for any device and for autograd. It is the oracle for the other backends."""
