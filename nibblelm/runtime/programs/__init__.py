"""Each back end's file, behind one call."""
