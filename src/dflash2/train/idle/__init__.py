"""`serve --learn`: training the drafter on served traffic while the server is idle (docs/serving.md)."""
