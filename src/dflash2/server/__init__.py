"""The HTTP server: several APIs over one engine."""
