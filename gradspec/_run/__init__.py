"""From entries to results: the plan, the runner and worker processes."""
