"""What sends a spool's mail on."""
