"""Calling a user's function: its settings, retries, executors, resources, batches and throttles."""
