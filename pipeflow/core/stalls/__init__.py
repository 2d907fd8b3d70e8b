"""Finding stalls. All of this only reads."""
