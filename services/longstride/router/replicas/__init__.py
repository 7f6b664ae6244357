"""Finds the replicas, sends them jobs, and moves a job to another replica when one is lost."""
