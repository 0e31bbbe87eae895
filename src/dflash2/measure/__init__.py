"""All measuring: `dflash2 bench` and `dflash2 analyze`."""
