"""A rollout backend for verl-omni. `plugin` registers it; all but it and `replica` run without verl."""
