"""Starts contenders, times them in turn and formats results. It knows no workload."""
