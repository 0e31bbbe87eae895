"""Where a drafter's acceptance is lost, and why."""
