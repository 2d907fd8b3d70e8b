"""Sources that learn when a record is finished: acknowledgements and checkpoints."""
