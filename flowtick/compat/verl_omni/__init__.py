"""A rollout backend for verl-omni. `plugin` registers it; `server` and `sampling` run without verl."""
