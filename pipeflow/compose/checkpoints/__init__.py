"""What a run has finished, kept on disk so that the next run need not do it again."""
