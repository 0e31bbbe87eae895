"""`dflash2 train`: rounds of rollouts and optimiser steps, within a budget of time or tokens."""
