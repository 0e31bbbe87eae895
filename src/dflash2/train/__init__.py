"""Online distillation: the target generates replies, and a drafter is trained on their hidden states."""
