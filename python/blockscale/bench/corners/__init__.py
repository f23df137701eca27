"""A search for slow cases, over the layers of models that the planner was not fitted to."""
