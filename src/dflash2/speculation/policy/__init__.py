"""The controller of strategy `auto`: how many draft tokens to verify, and when to run the drafter."""
