"""Where guesses come from: a drafter, the text so far, or both."""
