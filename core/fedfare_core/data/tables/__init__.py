"""Tables: reading their cells as people save them, and encoding their columns."""
