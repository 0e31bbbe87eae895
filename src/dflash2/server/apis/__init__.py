"""Each API's way of asking and of answering."""
