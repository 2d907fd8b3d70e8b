"""SMTP itself, on both sides, without I/O."""
