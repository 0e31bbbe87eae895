"""Carry a drafter over to another model: which one to start from, how tokens correspond, and the fit."""
