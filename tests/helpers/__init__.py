"""What several test modules share: tiny models, oracles, scripted parts and a server."""
