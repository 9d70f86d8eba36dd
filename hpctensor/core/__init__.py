"""The tensor, and the three things that can be done with one: apply, view and mutate."""
