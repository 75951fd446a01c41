"""Models on their own engines: one file for each format, behind `Network`. It knows no session."""
