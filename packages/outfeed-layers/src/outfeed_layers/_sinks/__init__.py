"""Where the callback sends records."""
