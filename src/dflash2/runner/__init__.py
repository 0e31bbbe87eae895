"""The one path from a request to a reply. The library, the server and every command go through it."""
