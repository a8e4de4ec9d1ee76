"""Every stored document, with one table of their kinds."""
